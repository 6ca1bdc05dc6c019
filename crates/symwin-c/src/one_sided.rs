//! Windows, signals, and the handles that kernels take.

use std::ffi::{c_int, c_void};

use symwin::{DeviceComm, DeviceHandle, RawWindow, Resources, Result, Signal, Signals};

use crate::arguments::{self, Elements, boxed, give, index, object};
use crate::comm::{Comm, Shared};
use crate::export;

type Stream = *mut c_void;

/// Something that a communicator made.
pub struct Made<T> {
    inner: T,
    comm: Shared,
}

impl<T> Made<T> {
    /// # Safety
    /// See the crate's documentation, for this and the rest.
    unsafe fn create(
        (comm, made): (*mut Comm, *mut *mut Self),
        make: impl FnOnce(&mut symwin::Comm) -> Result<T>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe {
            let shared = Comm::at(comm)?;
            let make =
                |comm: &mut symwin::Comm| Ok(Self { inner: make(comm)?, comm: shared.clone() });
            give(made, || shared.with(make).map(boxed))
        }
    }

    unsafe fn run<R>(
        (made, stream): (*const Self, Stream),
        call: impl FnOnce(&T, &mut symwin::Comm) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller vouches for both.
        unsafe {
            let made = object("the window or signals", made)?;
            made.comm.on(stream, |comm| call(&made.inner, comm))
        }
    }

    unsafe fn handle(
        made: *const Self,
        handle: *mut DeviceHandle,
        of: fn(&T) -> DeviceHandle,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe {
            give(handle, || Self::run((made, std::ptr::null_mut()), |inner, _| Ok(of(inner))))
        }
    }
}

type Window = Made<RawWindow>;
type Row = Made<Signals>;

fn elements(window: &RawWindow) -> Elements {
    Elements(window.local().device(), window.local().dtype())
}

/// # Safety
/// See the crate's documentation.
unsafe fn signal<R>(
    (row, index, stream): (*const Row, usize, Stream),
    call: impl FnOnce(&Signal, &mut symwin::Comm) -> Result<R>,
) -> Result<R> {
    // SAFETY: the caller vouches for it.
    unsafe { Row::run((row, stream), |row, comm| call(&row.get(index)?, comm)) }
}

export! {
    fn symwin_window_create(comm: *mut Comm, count: usize, dtype: c_int, window: *mut *mut Window) {
        Window::create((comm, window), |comm| comm.raw_window(&[count], arguments::dtype(dtype)?))
    }

    fn symwin_window_register(comm: *mut Comm, data: *mut c_void, count: usize, dtype: c_int, window: *mut *mut Window) {
        Window::create((comm, window), |comm| comm.register(Elements::of(comm, dtype)?.output(data, count)?))
    }

    fn symwin_put(window: *mut Window, peer: c_int, offset: usize, x: *const c_void, count: usize, stream: Stream) {
        Window::run((window, stream), |window, comm| {
            window.put(comm, index("peer", peer)?, elements(window).input(x, count)?, offset)
        })
    }

    fn symwin_put_signal(
        window: *mut Window, peer: c_int, offset: usize, x: *const c_void, count: usize,
        row: *mut Row, place: usize, amount: u64, stream: Stream,
    ) {
        let signal = object("the signals", row)?.inner.get(place)?;
        Window::run((window, stream), |window, comm| {
            let x = elements(window).input(x, count)?;
            window.put_signal(comm, index("peer", peer)?, x, offset, (&signal, amount))
        })
    }

    fn symwin_get(window: *mut Window, peer: c_int, offset: usize, out: *mut c_void, count: usize, stream: Stream) {
        Window::run((window, stream), |window, comm| {
            window.get(comm, index("peer", peer)?, elements(window).output(out, count)?, offset)
        })
    }

    fn symwin_signals_create(comm: *mut Comm, count: usize, row: *mut *mut Row) {
        Row::create((comm, row), |comm| comm.signals(count))
    }

    fn symwin_signal_add(row: *mut Row, place: usize, peer: c_int, amount: u64, stream: Stream) {
        signal((row, place, stream), |signal, comm| signal.add(comm, index("peer", peer)?, amount))
    }

    fn symwin_signal_wait(row: *mut Row, place: usize, arrivals: u64, stream: Stream) {
        signal((row, place, stream), |signal, comm| signal.wait(comm, arrivals))
    }

    fn symwin_signal_wait_until(row: *mut Row, place: usize, value: u64, stream: Stream) {
        signal((row, place, stream), |signal, comm| signal.wait_until(comm, value))
    }

    fn symwin_signal_read(row: *mut Row, place: usize, count: *mut u64, stream: Stream) {
        give(count, || signal((row, place, stream), Signal::read))
    }

    fn symwin_signal_reset(row: *mut Row, place: usize, stream: Stream) {
        signal((row, place, stream), Signal::reset)
    }

    fn symwin_device_comm_create(
        comm: *mut Comm, barriers: c_int, counters: c_int, contexts: c_int, made: *mut *mut Made<DeviceComm>,
    ) {
        let resources = Resources::new()
            .barriers(index("number of barriers", barriers)?)
            .counters(index("number of counters", counters)?)
            .contexts(index("number of contexts", contexts)?);
        Made::create((comm, made), |comm| comm.device_comm(resources))
    }

    fn symwin_device_comm_handle(made: *const Made<DeviceComm>, handle: *mut DeviceHandle) {
        Made::handle(made, handle, DeviceComm::device_handle)
    }

    fn symwin_window_handle(window: *const Window, handle: *mut DeviceHandle) {
        Window::handle(window, handle, RawWindow::device_handle)
    }

    fn symwin_signals_handle(row: *const Row, handle: *mut DeviceHandle) {
        Row::handle(row, handle, Signals::device_handle)
    }
}

#[unsafe(no_mangle)]
extern "C" fn symwin_window_local(window: Option<&Window>) -> *mut u8 {
    window.map_or(std::ptr::null_mut(), |window| window.inner.local().as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn symwin_window_peer(window: Option<&Window>, peer: c_int) -> *mut u8 {
    let part = window.and_then(|window| window.inner.peer(peer.try_into().ok()?).ok());
    part.map_or(std::ptr::null_mut(), |part| part.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn symwin_window_free(_window: Option<Box<Window>>) {}

#[unsafe(no_mangle)]
extern "C" fn symwin_signals_free(_row: Option<Box<Row>>) {}

#[unsafe(no_mangle)]
extern "C" fn symwin_device_comm_free(_made: Option<Box<Made<DeviceComm>>>) {}
