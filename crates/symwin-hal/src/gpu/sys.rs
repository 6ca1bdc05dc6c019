//! The part of CUDA's driver interface that symwin calls, under CUDA's own names. `hip.rs` fills the
//! same table from HIP.
//!
//! Tests check all of it against `cuda.h`. What is passed to HIP as it is has HIP's name after `=>`,
//! and is checked against HIP's header too.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::{entry_points, mirror};

/// An opaque object of the driver: a context, stream, event, module, function or graph.
pub type Handle = usize;
pub type Code = c_int;

/// `CUipcMemHandle` and `CUipcEventHandle`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

impl Default for IpcHandle {
    fn default() -> Self {
        Self([0; 64])
    }
}

mirror! {
    const CUDA_ERROR_INVALID_VALUE: Code = 1 => "hipErrorInvalidValue";
    const CUDA_ERROR_OUT_OF_MEMORY: Code = 2 => "hipErrorOutOfMemory";
    const CUDA_ERROR_DEINITIALIZED: Code = 4 => "hipErrorDeinitialized";
    const CUDA_ERROR_STUB_LIBRARY: Code = 34;
    const CUDA_ERROR_NO_DEVICE: Code = 100 => "hipErrorNoDevice";
    const CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: Code = 217 => "hipErrorPeerAccessUnsupported";
    const CUDA_ERROR_NOT_FOUND: Code = 500 => "hipErrorNotFound";
    const CUDA_ERROR_NOT_READY: Code = 600 => "hipErrorNotReady";
    const CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: Code = 704 => "hipErrorPeerAccessAlreadyEnabled";
    const CUDA_ERROR_PEER_ACCESS_NOT_ENABLED: Code = 705 => "hipErrorPeerAccessNotEnabled";
    const CUDA_ERROR_NOT_SUPPORTED: Code = 801 => "hipErrorNotSupported";

    const CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 1;
    const CU_DEVICE_ATTRIBUTE_WARP_SIZE: c_int = 10;
    const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
    const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
    const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
    const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
    const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_int = 110;
    const CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: c_int = 120;
    const CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: c_int = 132;
    const CU_DEVICE_ATTRIBUTE_MPS_ENABLED: c_int = 133;

    // HIP counts these from zero, and its adapter subtracts one.
    const CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK: c_int = 1 => "hipDevP2PAttrPerformanceRank + 1";
    const CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED: c_int = 2 => "hipDevP2PAttrAccessSupported + 1";
    const CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED: c_int = 3 => "hipDevP2PAttrNativeAtomicSupported + 1";
    const CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED: c_int = 4 => "hipDevP2PAttrHipArrayAccessSupported + 1";

    const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_int = 7 => "HIP_POINTER_ATTRIBUTE_BUFFER_ID";
    const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8 => "HIP_POINTER_ATTRIBUTE_IS_MANAGED";
    const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9 => "HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL";
    const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: c_int = 10 => "HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE";
    const CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: c_int = 17 => "HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE";

    const CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 0 => "HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK";
    const CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: c_int = 1 => "HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES";
    const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
    const CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH: c_int = 11;
    const CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT: c_int = 12;
    const CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH: c_int = 13;
    const CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: c_int = 14;
    const CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_int = 4;
    const CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
    const CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN: c_int = 10;
    const CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE: c_int = 1;

    const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
    const CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1 => "hipMemLocationTypeDevice";
    const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1 => "hipMemHandleTypePosixFileDescriptor";
    const CU_MEM_ALLOC_GRANULARITY_MINIMUM: c_int = 0 => "hipMemAllocationGranularityMinimum";
    const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3 => "hipMemAccessFlagsProtReadWrite";
    const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1 => "hipHostRegisterPortable";
    const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2 => "hipHostRegisterMapped";
    const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1 => "hipIpcMemLazyEnablePeerAccess";

    const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_int = 1;

    const CU_STREAM_NON_BLOCKING: c_uint = 1 => "hipStreamNonBlocking";
    const CU_STREAM_CAPTURE_STATUS_NONE: c_int = 0 => "hipStreamCaptureStatusNone";
    const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1 => "hipStreamCaptureModeThreadLocal";
    const CU_STREAM_CAPTURE_MODE_RELAXED: c_int = 2 => "hipStreamCaptureModeRelaxed";
    const CU_EVENT_DEFAULT: c_uint = 0 => "hipEventDefault";
    const CU_EVENT_DISABLE_TIMING: c_uint = 2 => "hipEventDisableTiming";
    const CU_EVENT_INTERPROCESS: c_uint = 4 => "hipEventInterprocess";
    const CU_EVENT_WAIT_EXTERNAL: c_uint = 1 => "hipEventWaitExternal";
    const CU_GRAPH_NODE_TYPE_HOST: c_int = 3 => "hipGraphNodeTypeHost";
    const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1 => "hipUserObjectNoDestructorSync";
    const CU_GRAPH_USER_OBJECT_MOVE: c_uint = 1 => "hipGraphUserObjectMove";
    ---
    struct CUDA_HOST_NODE_PARAMS => "hipHostNodeParams" { r#fn: usize, userData: usize }
    struct CUuuid => "hipUUID" { bytes: [u8; 16] }
    struct CUmemLocation => "hipMemLocation" { r#type: c_int, id: c_int }
    struct CUmemAccessDesc => "hipMemAccessDesc" { location: CUmemLocation, flags: c_int }
    struct CUmemAllocationProp => "hipMemAllocationProp" {
        r#type: c_int, requestedHandleTypes: c_int, location: CUmemLocation,
        win32HandleMetaData: usize, allocFlags: [u8; 8],
    }
    struct CUmemcpyAttributes {
        srcAccessOrder: c_int, srcLocHint: CUmemLocation, dstLocHint: CUmemLocation, flags: c_uint,
    }
    struct CUlaunchAttribute { id: c_int, value: [u64; 8] }
    struct CUlaunchConfig {
        gridDimX: c_uint, gridDimY: c_uint, gridDimZ: c_uint,
        blockDimX: c_uint, blockDimY: c_uint, blockDimZ: c_uint,
        sharedMemBytes: c_uint, hStream: Handle, attrs: *const CUlaunchAttribute, numAttrs: c_uint,
    }
}

entry_points! {
    pub struct Api {
        fn cuInit(c_uint) -> Code;
        fn cuDriverGetVersion(*mut c_int) -> Code;
        fn cuGetErrorName(Code, *mut *const c_char) -> Code;
        fn cuGetErrorString(Code, *mut *const c_char) -> Code;
        fn cuDeviceGetCount(*mut c_int) -> Code;
        fn cuDeviceGet(*mut c_int, c_int) -> Code;
        fn cuDeviceGetName(*mut c_char, c_int, c_int) -> Code;
        fn cuDeviceGetUuid_v2(*mut CUuuid, c_int) -> Code;
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> Code;
        fn cuDeviceTotalMem_v2(*mut usize, c_int) -> Code;
        fn cuDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> Code;
        fn cuDeviceGetP2PAttribute(*mut c_int, c_int, c_int, c_int) -> Code;
        fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> Code;
        fn cuCtxGetCurrent(*mut Handle) -> Code;
        fn cuCtxGetDevice(*mut c_int) -> Code;
        fn cuCtxSetCurrent(Handle) -> Code;
        fn cuCtxSynchronize() -> Code;
        fn cuCtxEnablePeerAccess(Handle, c_uint) -> Code;
        fn cuCtxDisablePeerAccess(Handle) -> Code;
        fn cuPointerGetAttribute(*mut c_void, c_int, u64) -> Code;
        fn cuMemGetAddressRange_v2(*mut u64, *mut usize, u64) -> Code;
        fn cuMemGetInfo_v2(*mut usize, *mut usize) -> Code;
        fn cuMemAlloc_v2(*mut u64, usize) -> Code;
        fn cuMemFree_v2(u64) -> Code;
        fn cuMemAllocAsync(*mut u64, usize, Handle) -> Code;
        fn cuMemFreeAsync(u64, Handle) -> Code;
        fn cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_int) -> Code;
        fn cuMemCreate(*mut u64, usize, *const CUmemAllocationProp, u64) -> Code;
        fn cuMemRelease(u64) -> Code;
        fn cuMemExportToShareableHandle(*mut c_int, u64, c_int, u64) -> Code;
        fn cuMemImportFromShareableHandle(*mut u64, usize, c_int) -> Code;
        fn cuMemAddressReserve(*mut u64, usize, usize, u64, u64) -> Code;
        fn cuMemAddressFree(u64, usize) -> Code;
        fn cuMemMap(u64, usize, usize, u64, u64) -> Code;
        fn cuMemUnmap(u64, usize) -> Code;
        fn cuMemSetAccess(u64, usize, *const CUmemAccessDesc, usize) -> Code;
        fn cuMemHostRegister_v2(*mut u8, usize, c_uint) -> Code;
        fn cuMemHostUnregister(*mut u8) -> Code;
        fn cuMemHostGetDevicePointer_v2(*mut u64, *mut u8, c_uint) -> Code;
        fn cuMemsetD8Async(u64, u8, usize, Handle) -> Code;
        fn cuMemcpyAsync(u64, u64, usize, Handle) -> Code;
        fn cuIpcGetMemHandle(*mut IpcHandle, u64) -> Code;
        fn cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, c_uint) -> Code;
        fn cuIpcCloseMemHandle(u64) -> Code;
        fn cuIpcGetEventHandle(*mut IpcHandle, Handle) -> Code;
        fn cuIpcOpenEventHandle(*mut Handle, IpcHandle) -> Code;
        fn cuModuleLoadData(*mut Handle, *const u8) -> Code;
        fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> Code;
        fn cuFuncGetAttribute(*mut c_int, c_int, Handle) -> Code;
        fn cuFuncSetAttribute(Handle, c_int, c_int) -> Code;
        fn cuOccupancyMaxPotentialClusterSize(*mut c_int, Handle, *const CUlaunchConfig) -> Code;
        fn cuLaunchKernelEx(*const CUlaunchConfig, Handle, *const *const c_void, *const *const c_void) -> Code;
        fn cuStreamCreateWithPriority(*mut Handle, c_uint, c_int) -> Code;
        fn cuStreamDestroy_v2(Handle) -> Code;
        fn cuStreamSynchronize(Handle) -> Code;
        fn cuStreamWaitEvent(Handle, Handle, c_uint) -> Code;
        fn cuStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, *mut *const Handle, *mut usize) -> Code;
        fn cuStreamBeginCapture_v2(Handle, c_int) -> Code;
        fn cuStreamEndCapture(Handle, *mut Handle) -> Code;
        fn cuThreadExchangeStreamCaptureMode(*mut c_int) -> Code;
        fn cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle) -> Code;
        fn cuGraphAddDependencies(Handle, *const Handle, *const Handle, usize) -> Code;
        fn cuGraphRemoveDependencies(Handle, *const Handle, *const Handle, usize) -> Code;
        fn cuGraphGetNodes(Handle, *mut Handle, *mut usize) -> Code;
        fn cuGraphNodeGetType(Handle, *mut c_int) -> Code;
        fn cuGraphHostNodeGetParams(Handle, *mut CUDA_HOST_NODE_PARAMS) -> Code;
        fn cuGraphHostNodeSetParams(Handle, *const CUDA_HOST_NODE_PARAMS) -> Code;
        fn cuUserObjectCreate(*mut Handle, *mut c_void, usize, c_uint, c_uint) -> Code;
        fn cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint) -> Code;
        fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> Code;
        fn cuGraphLaunch(Handle, Handle) -> Code;
        fn cuGraphDestroy(Handle) -> Code;
        fn cuGraphExecDestroy(Handle) -> Code;
        fn cuEventCreate(*mut Handle, c_uint) -> Code;
        fn cuEventDestroy_v2(Handle) -> Code;
        fn cuEventRecord(Handle, Handle) -> Code;
        fn cuEventQuery(Handle) -> Code;
        fn cuEventElapsedTime(*mut f32, Handle, Handle) -> Code;
    }
}

entry_points! {
    /// What drivers have only from CUDA 12.4 on.
    pub struct Newer {
        fn cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize) -> Code;
    }
}

entry_points! {
    /// What drivers have from CUDA 12.8 on. The header of CUDA 13 gives this name to a `_v2` without
    /// the index of the failed copy, but the driver's symbol keeps its signature.
    pub struct Batches {
        fn cuMemcpyBatchAsync(*const u64, *const u64, *const usize, usize, *const CUmemcpyAttributes, *const usize, usize, *mut usize, Handle) -> Code;
    }
}

entry_points! {
    /// Contexts beside the primary one, which HIP does not have.
    pub struct Contexts {
        fn cuCtxCreate_v2(*mut Handle, c_uint, c_int) -> Code;
        fn cuCtxPopCurrent_v2(*mut Handle) -> Code;
        fn cuCtxDestroy_v2(Handle) -> Code;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header::{Function, check, include_from_wheel};

    #[test]
    fn signatures_layouts_and_constants_match_the_header() {
        let include = include_from_wheel("nvidia/cu13/include").expect("scripts/test installs it");
        let handles = ["CUipcMemHandle", "CUipcEventHandle"];
        let tables = [Api::FUNCTIONS, Newer::FUNCTIONS, Batches::FUNCTIONS, Contexts::FUNCTIONS];
        let claims = (tables.into_iter().flatten())
            .map(Function::claim)
            .chain(CONSTANTS.iter().flat_map(|constant| constant.claim(0)))
            .chain(STRUCTS.iter().flat_map(|layout| layout.claims(0)))
            .chain(handles.map(|name| format!("sizeof({name}) == {}", size_of::<IpcHandle>())));
        // Otherwise macros would turn some names into those of later versions of their functions.
        let flags = [&include, "-D__CUDA_API_VERSION_INTERNAL"];
        check("cuda.h", &flags, claims).unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}
