//! `symwin._native`: conversions between Python and the `symwin` crate, and nothing else.

#![allow(unexpected_cfgs, reason = "the macro behind `multiple-pymethods` names a newer target")]

mod allocator;
mod array;
mod batch;
mod call;
mod comm;
mod device_comm;
mod error;
mod experts;
mod handle;
mod keepalive;
mod kernel;
mod logging;
mod msg;
mod options;
mod order;
mod peer;
mod pending;
mod product;
mod rows;
mod signal;
mod stream;
mod window;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

type Object<'py> = Bound<'py, PyAny>;
type Maybe<'py> = Option<Object<'py>>;

/// A fresh id for one job: 128 bytes to hand to every rank's `Comm`.
///
/// It is for this host alone, unless `interface` or SYMWIN_INTERFACE names a network interface, an
/// address or "auto". Then this process listens there, and must live until the ranks have come.
#[pyfunction]
#[pyo3(signature = (*, interface=None))]
fn unique_id<'py>(py: Python<'py>, interface: Option<&str>) -> PyResult<Bound<'py, PyBytes>> {
    let id = interface.map_or_else(symwin::UniqueId::new, symwin::UniqueId::on_interface);
    Ok(PyBytes::new(py, id.map_err(error::raise)?.as_bytes()))
}

/// A fresh id for a launcher that knows whether its ranks are on several hosts.
///
/// For one host no port is opened. For several, this process listens on SYMWIN_INTERFACE, else on
/// the interface that leads to the host `toward`, else on that of the default route.
#[pyfunction]
#[pyo3(signature = (*, several_hosts, toward=None))]
fn unique_id_for<'py>(
    py: Python<'py>,
    several_hosts: bool,
    toward: Option<&str>,
) -> PyResult<Bound<'py, PyBytes>> {
    let make = || match several_hosts {
        true => symwin::UniqueId::toward(toward),
        false => symwin::UniqueId::local(),
    };
    Ok(PyBytes::new(py, error::detached(py, make)?.as_bytes()))
}

/// A name that is the same for exactly those processes that count as being on this host.
#[pyfunction]
fn host_id() -> String {
    symwin::UniqueId::host()
}

/// Runs the command line, and returns its exit status. `program` is how to start it again.
#[pyfunction]
fn main(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| symwin_cli::main(&program, &arguments))
}

/// What `symwin info` prints.
#[pyfunction]
fn info(py: Python<'_>, json: bool) -> PyResult<String> {
    error::detached(py, || symwin_cli::describe(json))
}

#[pymodule(gil_used = false)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::Batch, comm::Comm, comm::create::init, device_comm::DeviceComm,
        device_comm::inline_ptx, device_comm::interpret_access, device_comm::interpret_add,
        device_comm::interpret_barrier, device_comm::interpret_fault,
        device_comm::interpret_settle, device_comm::interpret_wait, host_id, info,
        keepalive::finished_arrays, kernel::Kernel, main, pending::Creation, pending::Transfer,
        pending::Waiting, product::tree_product, rows::rms_norm, rows::softmax, signal::Signal,
        signal::Signals, unique_id, unique_id_for, window::Window, window::WindowPart,
    };

    #[pymodule_init]
    fn initialize(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let (py, sys) = (module.py(), module.py().import("sys")?);
        let folders = sys.getattr("path")?.try_iter()?.filter_map(|p| p.ok()?.extract().ok());
        symwin_hal::library::set_package_folders(folders.collect());
        crate::logging::forward(py)?;
        crate::experts::register(py)?;
        crate::msg::register(py)?;
        crate::peer::register(py)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
