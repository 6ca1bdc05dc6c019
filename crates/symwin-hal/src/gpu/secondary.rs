//! A second context on a GPU, for work that the primary context cannot take now.

use super::device::Gpu;
use super::sys::Contexts;
use super::vendor::Vendor;
use crate::{Error, Result};

/// It has kernels, hardware queues and a lock of its own, and reaches the primary context's memory.
/// The two take turns on the GPU, and it takes about half a second and half a gigabyte to make.
pub struct SecondaryContext {
    gpu: &'static Gpu,
    api: Contexts,
}

impl SecondaryContext {
    /// Makes one on the GPU of `primary`.
    pub fn new(primary: &Gpu) -> Result<Self> {
        let (driver, device, mut context) = (primary.driver, primary.device, 0);
        if driver.vendor != Vendor::Cuda {
            return Err(Error::Unsupported("HIP has one context for a GPU".into()));
        }
        let api = Contexts::load(&driver.library)?;
        // SAFETY: the output is a local, and the new context is the one that is popped.
        unsafe {
            driver.check("cuCtxCreate_v2", (api.cuCtxCreate_v2)(&raw mut context, 0, device))?;
            driver.check("cuCtxPopCurrent_v2", (api.cuCtxPopCurrent_v2)(&raw mut context))?;
        }
        let (ordinal, properties) = (primary.ordinal, primary.properties.clone());
        let gpu = Box::leak(Box::new(Gpu { driver, device, context, ordinal, properties }));
        Ok(Self { gpu, api })
    }

    /// The GPU as this context sees it.
    ///
    /// # Safety
    /// Neither it nor anything made with it outlives `self`.
    pub unsafe fn gpu(&self) -> &'static Gpu {
        self.gpu
    }
}

impl Drop for SecondaryContext {
    fn drop(&mut self) {
        if !self.gpu.driver.origin.forked() {
            // SAFETY: this owns the context, and nothing uses it any more.
            unsafe { (self.api.cuCtxDestroy_v2)(self.gpu.context) };
        }
    }
}
