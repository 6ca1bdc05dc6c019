//! A UCP context: settings, and memory registered for remote access.

use std::collections::BTreeMap;
use std::ffi::{CString, c_uint};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use symwin_hal::exit::ExitGuard;
use symwin_hal::fork::{Origin, without_forks};
use symwin_hal::{Error, Result};

use super::library::{self, Failure, OLDEST};
use super::sys::*;
use super::{fork, second_copy};
use crate::{Memory, Span, exit};

/// Where symwin departs from UCX's defaults. UCX's variables and the caller's options both win.
/// Each comes with the names in `TLS` of the transports that it is for.
const DEFAULTS: &[(&str, &str, &[&str])] = &[
    // Without this, UCX gives up shared memory on endpoints that must report a failed peer.
    ("MM_ERROR_HANDLING", "y", &["sm", "shm", "mm", "posix", "sysv"]),
    // Otherwise peers on one host put and get through TCP, and every poll makes a system call.
    ("TCP_PUT_ENABLE", "n", &["tcp"]),
    // With the default of 8 KiB, a large message over TCP is mostly system calls.
    ("TCP_TX_SEG_SIZE", "64k", &["tcp"]),
    // Otherwise UCX aborts the process if the peer goes between its `connect` and its first `send`.
    ("TCP_CONN_NB", "y", &["tcp"]),
];

/// Whether a `TLS` setting leaves any of `names`, the first three of which stand for them all.
/// UCX 1.18 warns of a setting for a transport that is not in use.
fn allows(tls: &str, names: &[&str]) -> bool {
    let listed = |name: &&str| tls.trim_start_matches('^').split(',').any(|item| item == *name);
    match tls.starts_with('^') {
        true => !names.iter().take(3).any(listed),
        false => listed(&"all") || names.iter().any(listed),
    }
}

pub(crate) struct Context {
    pub(super) api: &'static Api,
    pub(super) handle: Handle,
    pub origin: Origin,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

pub(super) fn memory_type(memory: Memory) -> c_uint {
    match memory {
        Memory::Host => UCS_MEMORY_TYPE_HOST,
        Memory::Cuda => UCS_MEMORY_TYPE_CUDA,
        Memory::Rocm => UCS_MEMORY_TYPE_ROCM,
    }
}

/// UCX's settings: its defaults, then its variables.
struct Config(&'static Api, Handle);

impl Config {
    fn read(api: &'static Api) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: null selects the usual prefix and no file.
        let status = unsafe { (api.ucp_config_read)(null(), null(), &mut handle) };
        Failure::check(status).map_err(|failure| failure.of("reading the UCX_* variables"))?;
        Ok(Self(api, handle))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let refused = |why: String| {
            Error::InvalidArgument(format!("UCX refuses the option {name}={value:?}: {why}"))
        };
        let text = |text| CString::new(text).map_err(|error| refused(error.to_string()));
        let (name, value) = (text(name)?, text(value)?);
        // SAFETY: the handle is live, and UCX copies both strings.
        let status = unsafe { (self.0.ucp_config_modify)(self.1, name.as_ptr(), value.as_ptr()) };
        Failure::check(status).map_err(|failure| refused(failure.to_string()))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and a context keeps its own copy of the settings.
        unsafe { (self.0.ucp_config_release)(self.1) }
    }
}

impl Context {
    pub fn new(options: &BTreeMap<String, String>) -> Result<Self> {
        let _guard = exit::UCX.enter()?;
        let is_fork = fork::forked_after_use();
        let ucx = library::load()?;
        fork::note_use(&ucx.library);
        let api = if is_fork { library::load_in_fork(&ucx.library)? } else { &ucx.api };
        let mut config = Config::read(api)?;
        let given = |name: &str| {
            options
                .get(name)
                .cloned()
                .or_else(|| symwin_hal::settings::text(&format!("UCX_{name}")))
        };
        let tls = given("TLS").unwrap_or_else(|| "all".into());
        for &(name, value, transports) in DEFAULTS {
            if given(name).is_none() && allows(&tls, transports) {
                config.set(name, value)?;
            }
        }
        for (name, value) in options {
            config.set(name, value)?;
        }
        if is_fork {
            second_copy::SETTINGS.iter().try_for_each(|(name, value)| config.set(name, value))?;
        }
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features: UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut handle = null_mut();
        // It loads UCX's modules, and a child that loads its own copy needs the loader in order.
        // SAFETY: the parameters and the settings outlive the call.
        let status = without_forks(|| unsafe {
            (api.ucp_init_version)(OLDEST.0, OLDEST.1, &params, config.1, &mut handle)
        });
        Failure::check(status)
            .map_err(|failure| failure.of("starting UCX with its TLS and NET_DEVICES settings"))?;
        Ok(Self { api, handle, origin: Origin::here() })
    }

    /// Nothing is given back to UCX in a fork, or once its destructors may be running.
    fn guard_release(&self) -> Option<ExitGuard> {
        exit::UCX.enter().ok().filter(|_| !self.origin.forked())
    }

    pub fn supports(&self, memory: Memory) -> bool {
        let mut attr =
            ucp_context_attr_t { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: UCX writes only the field that the mask names.
        unsafe { (self.api.ucp_context_query)(self.handle, &mut attr) };
        attr.memory_types & (1 << memory_type(memory)) != 0
    }

    /// Lets peers reach `span`.
    ///
    /// # Safety
    /// `span` must stay valid for reads and writes until the registration is dropped.
    pub unsafe fn register(self: &Arc<Self>, span: Span) -> Result<Registration> {
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: span.address,
            length: span.len,
            memory_type: memory_type(span.memory),
            ..Default::default()
        };
        let (mut handle, mut key, mut len) = (null_mut(), null_mut(), 0);
        // SAFETY: the caller vouches for the memory. The packed key is copied before its release.
        unsafe {
            Failure::check((self.api.ucp_mem_map)(self.handle, &params, &mut handle))
                .map_err(|failure| failure.of("ucp_mem_map"))?;
            let mut registration = Registration { context: self.clone(), handle, key: Vec::new() };
            Failure::check((self.api.ucp_rkey_pack)(self.handle, handle, &mut key, &mut len))
                .map_err(|failure| failure.of("ucp_rkey_pack"))?;
            registration.key = std::slice::from_raw_parts(key, len).to_vec();
            (self.api.ucp_rkey_buffer_release)(key);
            Ok(registration)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(_guard) = self.guard_release() {
            // SAFETY: workers and registrations hold the context, so none is left.
            unsafe { (self.api.ucp_cleanup)(self.handle) }
        }
    }
}

/// Memory that peers can reach with `key`.
pub(crate) struct Registration {
    context: Arc<Context>,
    handle: Handle,
    pub key: Vec<u8>,
}

// SAFETY: the handle is only passed to the context, which UCX locks.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(_guard) = self.context.guard_release() {
            // SAFETY: the handle came from this context and is unmapped once.
            unsafe { (self.context.api.ucp_mem_unmap)(self.context.handle, self.handle) };
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_default_is_set_only_for_a_transport_in_use() {
        let settings = ["all", "tcp", "posix,cuda", "^sm", "^sysv,tcp"];
        let allowed = |names| settings.map(|tls| super::allows(tls, names));
        assert_eq!(allowed(super::DEFAULTS[0].2), [true, false, true, false, true]);
        assert_eq!(allowed(&["tcp"]), [true, true, false, true, false]);
    }
}
