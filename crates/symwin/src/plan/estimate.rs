//! A model of how long a call takes, for `Batch::estimate`.

use std::time::Duration;

use symwin_kernels::abi::PACK_BYTES;

use super::select::Algorithm;
use super::signature::Signature;
use super::tiling::NETWORK_ROUND_BYTES;
use super::topology::{Interconnect, Topology};

impl Topology {
    /// The trips that a call makes, and the most bytes that a rank sends or receives.
    pub fn cost(self, call: Signature) -> (u32, usize) {
        let (algorithm, others) = (self.select(call, Default::default).algorithm, self.ranks - 1);
        let span = self.span_packs(call, algorithm) * PACK_BYTES;
        match algorithm {
            Algorithm::Barrier => (1, 0),
            Algorithm::OneShot => (1, others * span),
            Algorithm::TwoShot
            | Algorithm::Direct
            | Algorithm::CrossMemory
            | Algorithm::Staged
            | Algorithm::Nccl => {
                let passes = 1 + usize::from(call.kind.reduces() && call.kind.forwards());
                (2, passes * others * span)
            }
        }
    }

    pub fn estimate(self, call: Signature) -> Duration {
        if let Interconnect::GpuNetwork(each) = self.link {
            return self.estimate_by_rails(each, call);
        }
        let (hops, bytes) = self.cost(call);
        self.time(hops, bytes)
    }

    /// After a trip that compares the calls, data goes in phases of one step within each host and
    /// one between the ranks in the same place of each. Each phase also copies it in GPU memory.
    /// With several rounds, the slower kind of step hides the other in all but one.
    fn estimate_by_rails(self, each: usize, call: Signature) -> Duration {
        const COPY_BYTES_PER_S: f64 = 1.3e12;
        let (part, hosts) = (call.bytes(), self.ranks.div_ceil(each));
        let (phases, whole) = match self.select(call, Default::default).algorithm {
            Algorithm::Barrier => (0, 0),
            algorithm if algorithm != Algorithm::OneShot && call.kind.forwards() => (2, part),
            Algorithm::OneShot
            | Algorithm::TwoShot
            | Algorithm::Direct
            | Algorithm::CrossMemory
            | Algorithm::Staged
            | Algorithm::Nccl => (1, part * self.ranks),
        };
        let own = if call.kind.has_one_receiver() { whole } else { whole / each };
        let within_host =
            Self { link: Interconnect::GpuFabric, ..self }.time(1, whole / each * (each - 1));
        let copies = Duration::from_secs_f64(2e-6 + whole as f64 / COPY_BYTES_PER_S);
        let (local, network) = (within_host + copies, self.time(1, own - own / hosts));
        let rounds = whole.div_ceil(NETWORK_ROUND_BYTES).max(1) as u32;
        self.time(1, 0) + phases * (local.max(network) + local.min(network) / rounds)
    }

    /// A model: a launch, the trips, and a rank's share of the bandwidth. The figures for the host
    /// and for one GPU are fitted to docs/performance.md. Those between GPUs are nominal for NVLink
    /// and PCIe 4, and between their hosts a GPU is assumed to have 400 Gb/s of InfiniBand to itself.
    pub fn time(self, hops: u32, bytes: usize) -> Duration {
        let (launch_us, hop_us, bytes_per_us) = match self.link {
            Interconnect::SharedMemory => (0.0, 0.2, 10e3),
            Interconnect::Network => (0.0, 10.0 * f64::from(self.ranks.max(2).ilog2()), 2e3),
            Interconnect::GpuNetwork(each) => (5.0, 5.0 + 0.2 * (self.ranks / each) as f64, 50e3),
            Interconnect::OneGpu => (0.3 * self.ranks as f64, 1.3, 900e3 / self.ranks as f64),
            Interconnect::GpuFabric => (1.0, 2.5, 370e3),
            Interconnect::Pcie => (1.0, 3.0, 25e3),
            Interconnect::HostMemory => (1.0, 5.0, 20e3),
        };
        Duration::from_secs_f64(
            (launch_us + f64::from(hops) * hop_us + bytes as f64 / bytes_per_us) / 1e6,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Kind;

    #[test]
    fn the_docs_have_the_models_figures() {
        let row = |ranks: usize| {
            let topology = match ranks {
                8 => Topology::new(8, Interconnect::GpuFabric),
                _ => Topology::new(ranks, Interconnect::GpuNetwork(8)),
            };
            let cell = |count| {
                let time = topology.estimate(Signature { count, ..Signature::of(Kind::AllReduce) });
                format!(" {:.0} |", time.as_secs_f64() * 1e6)
            };
            format!("| {ranks} |{}\n", [8, 64 << 10, 1 << 20, 16 << 20, 1 << 30].map(cell).concat())
        };
        let table = [8, 16, 64, 256, 1024].map(row).concat();
        let docs = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/hosts.md");
        assert!(std::fs::read_to_string(docs).unwrap().contains(&table), "\n{table}");
    }
}
