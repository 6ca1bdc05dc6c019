//! `symwin_comm`.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use symwin::{Control, Device, Error, Result, Stream, UniqueId};

use crate::arguments::{Settings, boxed, config, duration, give, index, list, object};
use crate::{export, invalid};

/// A communicator, which its windows share. It is `None` once closed.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<Option<symwin::Comm>>>);

impl Shared {
    fn lock(&self) -> Result<MutexGuard<'_, Option<symwin::Comm>>> {
        match self.0.try_lock() {
            Ok(comm) => Ok(comm),
            Err(TryLockError::Poisoned(comm)) => Ok(comm.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(invalid!("another thread is in a call of this communicator"))
            }
        }
    }

    /// Makes a call that has no stream.
    pub fn with<T>(&self, call: impl FnOnce(&mut symwin::Comm) -> Result<T>) -> Result<T> {
        let mut comm = self.lock()?;
        let comm =
            comm.as_mut().ok_or_else(|| Error::Closed("the communicator is closed".into()))?;
        comm.set_stream(None);
        call(comm)
    }

    /// # Safety
    /// `stream` is null, or a live stream of the communicator's GPU.
    pub unsafe fn on<T>(
        &self,
        stream: *mut c_void,
        call: impl FnOnce(&mut symwin::Comm) -> Result<T>,
    ) -> Result<T> {
        self.with(|comm| {
            // SAFETY: the caller vouches for it.
            comm.set_stream(Some(unsafe { Stream::from_raw(stream.expose_provenance()) }));
            call(comm)
        })
    }
}

pub struct Comm {
    pub shared: Shared,
    handle: Control,
    rank: usize,
    size: usize,
    device: Device,
    lost: Vec<c_int>,
    last_completed: u64,
}

impl Comm {
    fn wrap(comm: symwin::Comm) -> *mut Self {
        Self::wrap_after(comm, &[], 0)
    }

    fn wrap_after(comm: symwin::Comm, lost: &[usize], last_completed: u64) -> *mut Self {
        let lost = lost.iter().map(|&rank| rank as c_int).collect();
        let (handle, rank, size, device) =
            (comm.control(), comm.rank(), comm.size(), comm.device());
        boxed(Self {
            shared: Shared(Arc::new(Mutex::new(Some(comm)))),
            handle,
            rank,
            size,
            device,
            lost,
            last_completed,
        })
    }

    /// # Safety
    /// `comm` is null or has not been freed.
    pub unsafe fn at<'a>(comm: *const Self) -> Result<&'a Shared> {
        // SAFETY: the caller vouches for it.
        unsafe { object("the communicator", comm) }.map(|comm| &comm.shared)
    }

    /// Frees `comm`, and gives what was in it.
    ///
    /// # Safety
    /// The same.
    unsafe fn free(comm: *mut Self) -> Result<Option<symwin::Comm>> {
        if comm.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller vouches for it, and it came from `wrap`.
        unsafe {
            let inner = Self::at(comm)?.lock()?.take();
            drop(Box::from_raw(comm));
            Ok(inner)
        }
    }
}

export! {
    fn symwin_init(settings: *const Settings, comm: *mut *mut Comm) {
        give(comm, || symwin::Comm::from_env(&config(settings)?).map(Comm::wrap))
    }

    fn symwin_unique_id(id: *mut [u8; 128]) {
        give(id, || Ok(*UniqueId::new()?.as_bytes()))
    }

    fn symwin_join(id: *const [u8; 128], rank: c_int, size: c_int, settings: *const Settings, comm: *mut *mut Comm) {
        let id = UniqueId::from_bytes(object("the id", id)?)?;
        let (rank, size) = (index("rank", rank)?, index("size", size)?);
        give(comm, || symwin::Comm::new(&id, rank, size, &config(settings)?).map(Comm::wrap))
    }

    fn symwin_split(comm: *mut Comm, color: c_int, key: c_int, child: *mut *mut Comm) {
        let split = |comm: &mut symwin::Comm| comm.split((color >= 0).then_some(color.into()), key.into());
        give(child, || Ok(Comm::at(comm)?.with(split)?.map_or(std::ptr::null_mut(), Comm::wrap)))
    }

    fn symwin_shrink(comm: *mut Comm, exclude: *const c_int, excluded: c_int, survivors: *mut *mut Comm) {
        let exclude = list("exclude", exclude, index("number of excluded ranks", excluded)?)?;
        let exclude: Vec<_> = exclude.iter().map(|&rank| index("excluded rank", rank)).collect::<Result<_>>()?;
        give(survivors, || {
            let shrunk = Comm::at(comm)?.with(|comm| comm.shrink(&exclude))?;
            Ok(Comm::wrap_after(shrunk.comm, &shrunk.lost, shrunk.last_completed))
        })
    }

    fn symwin_close(comm: *mut Comm) {
        Comm::free(comm)?.map_or(Ok(()), |mut comm| {
            comm.set_stream(None);
            comm.close()
        })
    }

    fn symwin_set_timeout(comm: *mut Comm, seconds: f64) {
        object("the communicator", comm)?.handle.set_timeout(duration(seconds)?)
    }

    fn symwin_poll(comm: *const Comm) {
        object("the communicator", comm)?.handle.poll()
    }

    fn symwin_abort(comm: *mut Comm) {
        object("the communicator", comm).map(|comm| comm.handle.abort())
    }

    fn symwin_synchronize(comm: *mut Comm, stream: *mut c_void) {
        Comm::at(comm)?.on(stream, symwin::Comm::synchronize)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn symwin_drop(comm: *mut Comm) {
    // SAFETY: see the crate's documentation.
    crate::status::guard("symwin_drop", || unsafe { Comm::free(comm) }.map(drop));
}

#[unsafe(no_mangle)]
extern "C" fn symwin_rank(comm: Option<&Comm>) -> c_int {
    comm.map_or(-1, |comm| comm.rank as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn symwin_size(comm: Option<&Comm>) -> c_int {
    comm.map_or(0, |comm| comm.size as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn symwin_device(comm: Option<&Comm>) -> c_int {
    comm.and_then(|comm| comm.device.ordinal()).map_or(-1, |ordinal| ordinal as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn symwin_lost(comm: Option<&Comm>, count: Option<&mut c_int>) -> *const c_int {
    let lost = comm.map_or(&[][..], |comm| &comm.lost);
    count.into_iter().for_each(|count| *count = lost.len() as c_int);
    lost.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn symwin_last_completed(comm: Option<&Comm>) -> u64 {
    comm.map_or(0, |comm| comm.last_completed)
}
