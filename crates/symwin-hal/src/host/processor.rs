//! Where processors differ in the best way to move memory. AMD's row was measured on Zen 4, and
//! the other on Skylake.

use std::sync::LazyLock;

/// What this processor is good at. Every rank of a host gets the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor {
    /// Stores that pass the caches fill memory faster, since they do not read it first.
    pub streams_well: bool,
    /// Two cores may share no cache, so that a copy through shared memory costs more than one
    /// through the kernel, even where the sender would be idle.
    pub has_distant_cores: bool,
}

impl Processor {
    /// That of this host.
    #[inline]
    pub fn get() -> Self {
        static IS_ZEN: LazyLock<bool> = LazyLock::new(is_zen);
        Self { streams_well: *IS_ZEN, has_distant_cores: *IS_ZEN }
    }
}

/// Only AMD has ever had SSE4a.
fn is_zen() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
