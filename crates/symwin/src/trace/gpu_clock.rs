//! From a GPU's clock to its host's. They drift apart by some parts in a million, so a time is placed
//! between two readings of both.

/// The most that the clocks are taken to drift: one part in so many.
const DRIFT: u64 = 20_000;

/// The GPU's clock showed `gpu` at the host's time `host`, or up to `doubt` before.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub gpu: u64,
    pub host: u64,
    pub doubt: u64,
}

#[derive(Default)]
pub(crate) struct GpuClock {
    before: Option<Reading>,
    last: Option<Reading>,
    has_been_set: bool,
}

impl GpuClock {
    /// Takes a reading, unless the last one still says more.
    pub fn add(&mut self, new: Reading) {
        self.has_been_set |= new.doubt < 1_000_000;
        let drifted = |last: Reading| last.doubt + new.host.saturating_sub(last.host) / DRIFT;
        if self.last.is_none_or(|last| new.doubt <= drifted(last)) {
            self.before = self.last.replace(new);
        }
    }

    /// Whether it has had a reading that is right to a millisecond.
    pub fn is_set(&self) -> bool {
        self.has_been_set
    }

    /// None before the first reading.
    pub fn to_host(&self, gpu: u64) -> Option<u64> {
        let offset = |reading: Reading| reading.host.wrapping_sub(reading.gpu);
        let (last, before) = (self.last?, self.before.or(self.last)?);
        let since = |reading: Reading| last.gpu.wrapping_sub(reading.gpu) as i64 as f64;
        let part = (since(Reading { gpu, ..last }) / since(before).max(1.0)).clamp(0.0, 1.0);
        let drift = offset(before).wrapping_sub(offset(last)) as i64 as f64;
        // As far as the earlier reading may have been late, it shows no drift.
        let drift = drift - drift.clamp(0.0, before.doubt as f64);
        Some(gpu.wrapping_add(offset(last)).wrapping_add_signed((part * drift) as i64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drift_is_shared_out_and_a_doubtful_reading_is_left_out() {
        let (mut clock, epoch) = (GpuClock::default(), 1 << 60);
        assert_eq!(clock.to_host(epoch), None);
        for (gpu, host, doubt) in
            [(0, 500, 5), (1_000_000, 1_000_540, 5), (2_000_000, 1 << 22, 999)]
        {
            clock.add(Reading { gpu: epoch + gpu, host, doubt });
        }
        let times = [0, 500_000, 2_000_000].map(|gpu| clock.to_host(epoch + gpu).unwrap());
        assert_eq!(times, [500, 500_520, 2_000_540]);

        let mut clock = GpuClock::default();
        for (gpu, host, doubt) in [(0, 9_000_000, 9_000_000), (10_000_000, 10_000_500, 5)] {
            assert!(!clock.is_set());
            clock.add(Reading { gpu, host, doubt });
        }
        assert!(clock.is_set());
        assert_eq!(clock.to_host(0), Some(500));
    }
}
