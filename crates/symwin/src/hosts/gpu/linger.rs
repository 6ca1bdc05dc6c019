//! Dropping a communicator never waits, but its queued calls still run. The other hosts must not
//! hear that the rank has left before they have, and it must still hear of their faults.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::Engine;
use crate::job::TICK;

/// An engine that a thread keeps after it is dropped, until its GPU has run its calls.
pub(crate) struct Lingering(ManuallyDrop<Box<Engine>>);

impl Lingering {
    pub fn new(engine: Engine) -> Self {
        Self(ManuallyDrop::new(engine.into()))
    }

    pub fn close(self) {
        // SAFETY: `self` is not dropped, so the engine is taken only here.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }.close();
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut engine = unsafe { ManuallyDrop::take(&mut self.0) };
        if engine.job.origin.forked() {
            return;
        }
        engine.bridge.give_up_started();
        if engine.local.is_idle() {
            return engine.bridge.publish_call();
        }
        let _ = std::thread::Builder::new().name("symwin-linger".into()).spawn(move || {
            while !engine.local.is_idle() {
                std::thread::sleep(TICK / 10);
            }
            engine.bridge.publish_call();
        });
    }
}

impl Deref for Lingering {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Lingering {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}
