//! Where processors differ in the best way to move memory. It was measured on Skylake, Zen 3
//! and Zen 4.

use std::sync::LazyLock;

/// What this processor is good at. Every rank of a host gets the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor {
    /// Stores that pass the caches fill memory faster, since they do not read it first.
    pub streams_well: bool,
    /// They also outrun the kernel's copy, by so much that one more copy in the cache pays.
    pub outruns_kernel: bool,
    /// Two cores may share no cache, so that a copy through their caches costs more than one
    /// through the kernel, even where the sender would be idle.
    pub has_distant_cores: bool,
}

impl Processor {
    /// That of this host.
    #[inline]
    pub fn get() -> Self {
        static THIS: LazyLock<Processor> = LazyLock::new(Processor::detect);
        *THIS
    }

    fn detect() -> Self {
        // Only AMD has ever had SSE4a, and it has AVX-512 from Zen 4 on.
        #[cfg(target_arch = "x86_64")]
        let (is_zen, is_recent) = (
            is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx2"),
            is_x86_feature_detected!("avx512f"),
        );
        #[cfg(not(target_arch = "x86_64"))]
        let (is_zen, is_recent) = (false, false);
        Self {
            streams_well: is_zen,
            outruns_kernel: is_zen && is_recent,
            has_distant_cores: is_zen,
        }
    }
}
