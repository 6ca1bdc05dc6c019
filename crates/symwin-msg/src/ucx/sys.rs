//! The part of UCP's C interface that symwin calls, under UCP's own names.
//!
//! UCP reads only the fields of a struct that its mask names, so a struct may stop after the last
//! field that is used. A test compiles everything here against the real header.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Status = i8;
pub type Handle = *mut c_void;
/// Null for "done", a small negative number for an error, otherwise a request.
pub type StatusPtr = *mut c_void;

symwin_hal::mirror! {
    const UCS_OK: Status = 0;
    const UCS_INPROGRESS: Status = 1;
    const UCS_ERR_CANCELED: Status = -16;
    const UCS_ERR_LAST: Status = -100;
    const UCS_MEMORY_TYPE_HOST: c_uint = 0;
    const UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    const UCS_MEMORY_TYPE_ROCM: c_uint = 3;
    const UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    const UCP_FEATURE_RMA: u64 = 1 << 1;
    const UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    const UCP_FEATURE_AM: u64 = 1 << 6;
    const UCP_PARAM_FIELD_FEATURES: u64 = 1;
    const UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    const UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    const UCP_EP_ATTR_FIELD_TRANSPORTS: u64 = 1 << 3;
    const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    const UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    const UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
    const UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
    const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    const UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    const UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    const UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    const UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    const UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    const UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    const UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2;
    const UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    ---
    struct ucp_params_t {
        field_mask: u64, features: u64, request_size: usize, request_init: Handle,
        request_cleanup: Handle, tag_sender_mask: u64, mt_workers_shared: c_int,
    }
    struct ucp_context_attr_t {
        field_mask: u64, request_size: usize, thread_mode: c_uint, memory_types: u64,
    }
    struct ucp_worker_params_t { field_mask: u64, thread_mode: c_uint }
    struct ucp_err_handler_t { cb: *const c_void, arg: *const c_void }
    struct ucp_ep_params_t {
        field_mask: u64, address: *const u8, err_mode: c_uint, err_handler: ucp_err_handler_t,
    }
    struct ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    struct ucp_transports_t {
        entries: *mut ucp_transport_entry_t, num_entries: c_uint, entry_size: usize,
    }
    struct ucp_ep_attr_t {
        field_mask: u64, name: [c_char; 32], local_sockaddr: libc::sockaddr_storage,
        remote_sockaddr: libc::sockaddr_storage, transports: ucp_transports_t,
    }
    struct ucp_request_param_t {
        op_attr_mask: u32, flags: u32, request: Handle, cb: *const c_void, datatype: u64,
        user_data: *const c_void, reply_buffer: Handle, memory_type: c_uint, recv_info: Handle,
        memh: Handle,
    }
    struct ucp_am_handler_param_t {
        field_mask: u64, id: c_uint, flags: u32, cb: *const c_void, arg: *const c_void,
    }
    struct ucp_am_recv_param_t { recv_attr: u64 }
    struct ucp_mem_map_params_t {
        field_mask: u64, address: *mut u8, length: usize, flags: c_uint, prot: c_uint,
        memory_type: c_uint,
    }
}

type Param = *const ucp_request_param_t;

/// The one function that UCX exports and its header does not declare, so it may be missing.
pub const UNDECLARED: &str = "ucp_ep_reqs_purge";

symwin_hal::entry_points! {
    pub struct Api {
        fn ucs_status_string(Status) -> *const c_char;
        fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
        fn ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
        fn ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
        fn ucp_config_release(Handle);
        fn ucp_init_version(c_uint, c_uint, *const ucp_params_t, Handle, *mut Handle) -> Status;
        fn ucp_context_query(Handle, *mut ucp_context_attr_t) -> Status;
        fn ucp_cleanup(Handle);
        fn ucp_worker_create(Handle, *const ucp_worker_params_t, *mut Handle) -> Status;
        fn ucp_worker_destroy(Handle);
        fn ucp_worker_progress(Handle) -> c_uint;
        fn ucp_worker_arm(Handle) -> Status;
        fn ucp_worker_get_efd(Handle, *mut c_int) -> Status;
        fn ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> Status;
        fn ucp_worker_release_address(Handle, *mut u8);
        fn ucp_worker_set_am_recv_handler(Handle, *const ucp_am_handler_param_t) -> Status;
        fn ucp_ep_create(Handle, *const ucp_ep_params_t, *mut Handle) -> Status;
        fn ucp_ep_query(Handle, *mut ucp_ep_attr_t) -> Status;
        fn ucp_ep_flush_nbx(Handle, Param) -> StatusPtr;
        fn ucp_ep_close_nbx(Handle, Param) -> StatusPtr;
        fn ucp_ep_reqs_purge(Handle, Status);
        fn ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, Param) -> StatusPtr;
        fn ucp_am_recv_data_nbx(Handle, Handle, *mut u8, usize, Param) -> StatusPtr;
        fn ucp_am_data_release(Handle, Handle);
        fn ucp_request_free(Handle);
        fn ucp_mem_map(Handle, *const ucp_mem_map_params_t, *mut Handle) -> Status;
        fn ucp_mem_unmap(Handle, Handle) -> Status;
        fn ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> Status;
        fn ucp_rkey_buffer_release(*mut u8);
        fn ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> Status;
        fn ucp_rkey_ptr(Handle, u64, *mut *mut u8) -> Status;
        fn ucp_rkey_destroy(Handle);
        fn ucp_put_nbx(Handle, *const u8, usize, u64, Handle, Param) -> StatusPtr;
        fn ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, Param) -> StatusPtr;
    }
}

#[cfg(test)]
mod tests {
    use symwin_hal::header::{Function, check};

    use super::*;

    #[test]
    fn layouts_and_constants_match_the_header_of_the_loaded_ucx() {
        let library = crate::ucx::library::load().unwrap().path.clone().unwrap();
        let include = library.ancestors().map(|folder| folder.join("include"));
        let include = include.into_iter().find(|folder| folder.join("ucp/api/ucp.h").exists());
        let include = include.expect("UCX's headers, which its wheel has beside the library");
        let claims =
            (Api::FUNCTIONS.iter().filter(|it| it.name != UNDECLARED).map(Function::claim))
                .chain(CONSTANTS.iter().flat_map(|constant| constant.claim(0)))
                .chain(STRUCTS.iter().flat_map(|layout| layout.field_claims(0)));
        check("ucp/api/ucp.h", &[format!("-I{}", include.display())], claims)
            .unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}
