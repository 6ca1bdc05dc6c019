//! What `--full` adds for the routes that work: conformance, litmus tests and a sweep.

use std::fmt::Write;

use symwin::Result;

use super::trial::Trial;
use super::{Doctor, Finding, Ranks};
use crate::bench::{Survey, binary};

const REMEDY: &str =
    "Please report this, with the page that `symwin doctor --full --report F` writes.";

pub fn examine(doctor: &mut Doctor<'_>) -> Result<()> {
    let routes = std::mem::take(&mut doctor.routes);
    doctor.begin_section("Conformance")?;
    for (route, ranks) in &routes {
        doctor.report(route, doctor.attempt(Trial::Conformance, ranks, REMEDY))?;
    }
    let on_gpus =
        |(_, ranks): &&(_, Ranks)| matches!(ranks, Ranks::Processes(_, on) if on != "cpu");
    if let Some((_, Ranks::Processes(count, device))) = routes.iter().rfind(on_gpus) {
        let ranks = Ranks::WithoutPeerAccess(*count, device.clone());
        doctor.report("through host memory", doctor.attempt(Trial::Conformance, &ranks, REMEDY))?;
    }
    if let Some((_, Ranks::Processes(_, device))) = routes.iter().find(on_gpus) {
        let remedy = "If reads were stale, a flag can overtake its data here, and results may be \
                      wrong. Check the board's PCIe settings, such as ACS, and report this. \
                      SYMWIN_P2P=0 avoids peer access.";
        doctor.begin_section("Litmus tests")?;
        let one = Ranks::Processes(1, device.clone());
        doctor.report("memory ordering", doctor.attempt(Trial::Litmus, &one, remedy))?;
    }
    // The widest route that does not only pose as one.
    let real = routes.iter().rfind(|(_, ranks)| !matches!(ranks, Ranks::PosingAsHosts(_)));
    real.map_or(Ok(()), |(route, ranks)| sweep(doctor, route, ranks))
}

fn sweep(doctor: &mut Doctor<'_>, route: &str, ranks: &Ranks) -> Result<()> {
    // Processes would take turns on one GPU, so there one process has the ranks as threads.
    let (route, ranks) = match ranks {
        Ranks::Processes(_, device) if device.contains(':') => {
            ("threads on one GPU", &Ranks::Processes(1, device.clone()))
        }
        _ => (route, ranks),
    };
    doctor.begin_section("Sweep")?;
    let said = match doctor.attempt(Trial::Sweep, ranks, REMEDY) {
        Finding::Works(said) => said,
        other => return doctor.report(route, other).map(drop),
    };
    doctor.survey = said.lines().find_map(|line| serde_json::from_str(line).ok());
    let finding =
        doctor.survey.as_ref().map_or(Finding::Fails(said), |it| Finding::Works(table(it)));
    doctor.report(route, finding).map(drop)
}

fn table(survey: &Survey) -> String {
    let contenders = survey.points.first().map_or(0, |point| point.us.len());
    let mut text = format!("µs a call of {} ranks; results checked\n{:23}", survey.ranks, "");
    text.extend(Survey::CONTENDERS.iter().take(contenders).map(|name| format!("{name:>10}")));
    for point in &survey.points {
        let _ = write!(text, "\n{:15}{:>8}", point.operation, binary(point.bytes));
        text.extend(point.us.iter().map(|us| format!("{us:>10.1}")));
    }
    text.extend(survey.without_nccl.iter().map(|reason| format!("\nNCCL was not timed: {reason}")));
    text
}
