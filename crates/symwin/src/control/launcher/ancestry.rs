//! The processes above this one. Their environments show which launcher set a variable.

use symwin_hal::settings;

/// A process above this one, with the variables that it was started with.
#[derive(Default)]
pub(super) struct Ancestor {
    pub pid: u32,
    /// Empty if the process belongs to another user.
    pub environment: Vec<(String, String)>,
}

impl Ancestor {
    pub fn variable(&self, name: &str) -> Option<String> {
        self.environment.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone())
    }
}

/// The ids of the processes above one that /proc has under this name. The parent comes first. The last is 0,
/// which stands for whatever is outside the PID namespace.
pub(crate) fn lineage(process: &str) -> impl Iterator<Item = u32> + use<> {
    let parent = |process: &str| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(parent(process), move |pid: &u32| parent(&pid.to_string()))
}

/// Those of this process.
pub(super) fn ancestors() -> Vec<Ancestor> {
    lineage("self").map(|pid| Ancestor { pid, environment: settings::of_process(pid) }).collect()
}
