//! A UCP endpoint, which always reports a failed peer.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use super::event::{Labelled, on_broken, on_sent, started};
use super::sys::*;
use super::worker::PACKET_ID;
use super::{Failure, Started, Worker};
use crate::wire::RawHeader;
use crate::{Memory, Span};

/// What shared memory carries at a time. UCX gathers a longer eager message in a buffer of its own,
/// at the cost of two more copies.
const SHARED_MEMORY_SEGMENT: usize = 8 << 10;

/// It must be dropped before its worker. Dropping it makes its requests complete with an error.
pub(crate) struct Endpoint {
    api: &'static Api,
    handle: Handle,
    argument: Arc<Labelled>,
    /// A packet longer than this is offered, whatever UCX would choose.
    pub most_eager: usize,
}

// SAFETY: it is used under its worker's lock.
unsafe impl Send for Endpoint {}

/// An endpoint that has been dropped. UCX keeps it for as long as it has requests.
pub(crate) struct ClosedEndpoint(Handle);

// SAFETY: it is used under its worker's lock.
unsafe impl Send for ClosedEndpoint {}

#[derive(Clone, Copy)]
pub(crate) enum Delivery {
    /// UCX chooses between sending the bytes and offering them.
    Any,
    /// The bytes come with the header.
    Eager,
}

/// A peer's registration, as one endpoint reaches it. It must be dropped before the worker.
pub(crate) struct RemoteKey(&'static Api, Handle);

// SAFETY: it is used under its worker's lock.
unsafe impl Send for RemoteKey {}

impl Worker {
    /// Starts connecting to what [`Worker::address`] gave, which UCX does not check. A failure comes
    /// as an event that carries `label`.
    pub fn connect(&mut self, address: &[u8], label: u32) -> Result<Endpoint, Failure> {
        let argument = Arc::new(Labelled { queue: self.queue.clone(), label });
        let handler = ucp_err_handler_t { cb: on_broken as _, arg: Arc::as_ptr(&argument).cast() };
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: handler,
        };
        let mut handle = null_mut();
        // SAFETY: the address outlives the call, and the handler's argument the endpoint.
        let status = unsafe { (self.api.ucp_ep_create)(self.handle, &params, &mut handle) };
        Failure::check(status)?;
        let mut endpoint = Endpoint { api: self.api, handle, argument, most_eager: usize::MAX };
        if endpoint.transports().iter().any(|lane| lane.ends_with("/memory")) {
            endpoint.most_eager = SHARED_MEMORY_SEGMENT;
        }
        Ok(endpoint)
    }

    /// Fails the requests that wait for the peer, which then touch no buffer. UCX does the same at
    /// the end of a close, but never gets there while the peer's shared-memory queue is full.
    ///
    /// # Safety
    /// The endpoint is this worker's, and has a request whose event has not been taken.
    pub unsafe fn fail_requests(&mut self, endpoint: &ClosedEndpoint) {
        if self.queue.events.borrow().is_empty() {
            // SAFETY: that request has not completed, so UCX still has the endpoint.
            unsafe { (self.api.ucp_ep_reqs_purge)(endpoint.0, UCS_ERR_CANCELED) }
        }
    }
}

impl Endpoint {
    pub fn close(self) -> ClosedEndpoint {
        ClosedEndpoint(self.handle)
    }

    pub fn uses_shared_memory(&self) -> bool {
        self.most_eager == SHARED_MEMORY_SEGMENT
    }

    fn request(&self, memory: Memory) -> ucp_request_param_t {
        self.argument.queue.request(on_sent as _, memory)
    }

    /// # Safety
    /// `header` and `data` must stay as they are until the request completes.
    pub unsafe fn send(&self, header: *const RawHeader, data: Span, delivery: Delivery) -> Started {
        let mut param = self.request(data.memory);
        param.flags = match delivery {
            Delivery::Any if data.len > self.most_eager => UCP_AM_SEND_FLAG_RNDV,
            Delivery::Any => 0,
            Delivery::Eager => UCP_AM_SEND_FLAG_EAGER,
        };
        let (send, size) = (self.api.ucp_am_send_nbx, size_of::<RawHeader>());
        // SAFETY: the endpoint is live, and the caller vouches for the memory.
        started(unsafe {
            send(self.handle, PACKET_ID, header.cast(), size, data.address, data.len, &param)
        })
    }

    /// `packed` must come from a registration of the peer. UCX does not check it.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey, Failure> {
        let mut key = null_mut();
        // SAFETY: the endpoint is live, and the bytes outlive the call.
        let status =
            unsafe { (self.api.ucp_ep_rkey_unpack)(self.handle, packed.as_ptr(), &mut key) };
        Failure::check(status).map(|()| RemoteKey(self.api, key))
    }

    /// # Safety
    /// `key` must cover `data.len` bytes at `to`. It and `data` must stay until completion.
    pub unsafe fn put(&self, data: Span, to: u64, key: &RemoteKey) -> Started {
        let (put, param) = (self.api.ucp_put_nbx, self.request(data.memory));
        // SAFETY: the endpoint is live, and the caller vouches for the rest.
        started(unsafe { put(self.handle, data.address, data.len, to, key.1, &param) })
    }

    /// # Safety
    /// As for [`put`](Self::put), and `into` must be writable.
    pub unsafe fn get(&self, into: Span, from: u64, key: &RemoteKey) -> Started {
        let (get, param) = (self.api.ucp_get_nbx, self.request(into.memory));
        // SAFETY: the endpoint is live, and the caller vouches for the rest.
        started(unsafe { get(self.handle, into.address, into.len, from, key.1, &param) })
    }

    pub fn flush(&self) -> Started {
        // SAFETY: the endpoint is live.
        started(unsafe { (self.api.ucp_ep_flush_nbx)(self.handle, &self.request(Memory::Host)) })
    }

    /// The transport and the device of each lane, as in `tcp/eth0`.
    pub fn transports(&self) -> Vec<String> {
        let mut entries = [ucp_transport_entry_t::default(); 64];
        let transports = ucp_transports_t {
            entries: entries.as_mut_ptr(),
            num_entries: entries.len() as _,
            entry_size: size_of::<ucp_transport_entry_t>(),
        };
        let field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
        let mut attr = ucp_ep_attr_t { field_mask, transports, ..Default::default() };
        // SAFETY: the endpoint is live, and UCX fills at most `num_entries` entries.
        unsafe { (self.api.ucp_ep_query)(self.handle, &mut attr) };
        // SAFETY: a name that UCX has set is a string that the context owns.
        let text = |name| unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let lanes = entries.iter().filter(|e| !e.transport_name.is_null());
        let lanes = lanes.filter(|e| !e.device_name.is_null());
        lanes.map(|e| format!("{}/{}", text(e.transport_name), text(e.device_name))).collect()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the handle is ours. UCX calls no error handler after a close, and lets a
        // request that is freed early run to its end.
        unsafe {
            if let Ok(Some(request)) = started((self.api.ucp_ep_close_nbx)(self.handle, &param)) {
                (self.api.ucp_request_free)(request.0 as Handle);
            }
        }
    }
}

impl RemoteKey {
    /// Where the peer's `address` is in this process, if UCX can map it. From UCX 1.21 on, it maps
    /// CUDA memory for the current GPU, until an endpoint to that process is closed.
    pub fn map(&self, address: u64) -> Result<u64, Failure> {
        let mut mapped = null_mut();
        // SAFETY: the key is live, and nothing is read or written at the address.
        Failure::check(unsafe { (self.0.ucp_rkey_ptr)(self.1, address, &mut mapped) })?;
        Ok(mapped as u64)
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no request uses it any more.
        unsafe { (self.0.ucp_rkey_destroy)(self.1) }
    }
}
