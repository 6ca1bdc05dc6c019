//! Alone in its process, since it counts the process's descriptors, mappings and threads.

use symwin::{Comm, Config, Device};

fn census() -> [usize; 3] {
    let entries = |folder| std::fs::read_dir(folder).unwrap().count();
    let shared = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    // A joined thread can stay listed for a moment.
    std::thread::sleep(std::time::Duration::from_millis(200));
    [entries("/proc/self/fd"), shared, entries("/proc/self/task")]
}

/// Some are closed, some dropped and some shrunk.
fn live(round: usize) {
    std::thread::scope(|scope| {
        for mut comm in Comm::local(2, &Config::new().device(Device::Cpu)).unwrap() {
            scope.spawn(move || {
                let _window = comm.window::<u8>(100).unwrap();
                match round % 3 {
                    0 => comm.close().unwrap(),
                    1 => drop(comm),
                    _ => drop(comm.shrink(&[]).unwrap()),
                }
            });
        }
    });
}

#[test]
fn a_thousand_communicators_leave_nothing_behind() {
    live(0);
    let before = census();
    (0..1000).for_each(live);
    assert_eq!(census(), before);
}
