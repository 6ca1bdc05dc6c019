// The mock as a HIP runtime and hiprtc, with 64 lanes. Where HIP differs from CUDA, a function
// has the type that HIP's own header gives it, and reads its arguments by that header's names.
#include <hip/hip_runtime_api.h>

#define SW_HOST_LANES 64
#define FIRST_GPU 0
#include "cuda.cpp"
#include "nvrtc.cpp"

thread_local hipError_t last_error;

static hipError_t result(int code) { return code ? last_error = hipError_t(code) : hipSuccess; }

#define SAME(hip, cuda) decltype(cuda) as_##hip asm(#hip) __attribute__((alias(#cuda)));
#define SAME_RTC(hip, cuda) SAME(hiprtc##hip, nvrtc##cuda)

extern "C" {

SAME(hipInit, cuInit)
SAME(hipDrvGetErrorString, cuGetErrorString)
SAME(hipGetDeviceCount, cuDeviceGetCount)
SAME(hipGetDevice, cuCtxGetDevice)
SAME(hipDeviceGet, cuDeviceGet)
SAME(hipDeviceGetName, cuDeviceGetName)
SAME(hipDeviceGetUuid, cuDeviceGetUuid_v2)
SAME(hipDeviceTotalMem, cuDeviceTotalMem_v2)
SAME(hipDeviceCanAccessPeer, cuDeviceCanAccessPeer)
SAME(hipDeviceSynchronize, cuCtxSynchronize)
SAME(hipPointerGetAttribute, cuPointerGetAttribute)
SAME(hipMemGetAddressRange, cuMemGetAddressRange_v2)
SAME(hipMemGetInfo, cuMemGetInfo_v2)
SAME(hipMalloc, cuMemAlloc_v2)
SAME(hipMallocAsync, cuMemAllocAsync)
SAME(hipMallocManaged, cuMemAllocManaged)
SAME(hipFree, cuMemFree_v2)
SAME(hipFreeAsync, cuMemFreeAsync)
SAME(hipMemGetAllocationGranularity, cuMemGetAllocationGranularity)
SAME(hipMemRelease, cuMemRelease)
SAME(hipMemExportToShareableHandle, cuMemExportToShareableHandle)
SAME(hipMemImportFromShareableHandle, cuMemImportFromShareableHandle)
SAME(hipMemAddressReserve, cuMemAddressReserve)
SAME(hipMemAddressFree, cuMemAddressFree)
SAME(hipMemMap, cuMemMap)
SAME(hipMemUnmap, cuMemUnmap)
SAME(hipMemSetAccess, cuMemSetAccess)
SAME(hipHostRegister, cuMemHostRegister_v2)
SAME(hipHostUnregister, cuMemHostUnregister)
SAME(hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2)
SAME(hipMemsetD8Async, cuMemsetD8Async)
SAME(hipIpcGetMemHandle, cuIpcGetMemHandle)
SAME(hipIpcOpenMemHandle, cuIpcOpenMemHandle_v2)
SAME(hipIpcCloseMemHandle, cuIpcCloseMemHandle)
SAME(hipIpcGetEventHandle, cuIpcGetEventHandle)
SAME(hipIpcOpenEventHandle, cuIpcOpenEventHandle)
SAME(hipModuleLoadData, cuModuleLoadData)
SAME(hipModuleGetFunction, cuModuleGetFunction)
SAME(hipFuncGetAttribute, cuFuncGetAttribute)
SAME(hipStreamCreateWithFlags, cuStreamCreate)
SAME(hipStreamCreateWithPriority, cuStreamCreateWithPriority)
SAME(hipStreamDestroy, cuStreamDestroy_v2)
SAME(hipStreamSynchronize, cuStreamSynchronize)
SAME(hipStreamWaitEvent, cuStreamWaitEvent)
SAME(hipStreamGetCaptureInfo_v2, cuStreamGetCaptureInfo_v2)
SAME(hipStreamBeginCapture, cuStreamBeginCapture_v2)
SAME(hipStreamEndCapture, cuStreamEndCapture)
SAME(hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)
SAME(hipGraphAddEventRecordNode, cuGraphAddEventRecordNode)
SAME(hipGraphAddDependencies, cuGraphAddDependencies)
SAME(hipGraphRemoveDependencies, cuGraphRemoveDependencies)
SAME(hipGraphGetNodes, cuGraphGetNodes)
SAME(hipGraphNodeGetType, cuGraphNodeGetType)
SAME(hipGraphHostNodeGetParams, cuGraphHostNodeGetParams)
SAME(hipGraphHostNodeSetParams, cuGraphHostNodeSetParams)
SAME(hipUserObjectCreate, cuUserObjectCreate)
SAME(hipGraphRetainUserObject, cuGraphRetainUserObject)
SAME(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags)
SAME(hipGraphLaunch, cuGraphLaunch)
SAME(hipGraphDestroy, cuGraphDestroy)
SAME(hipGraphExecDestroy, cuGraphExecDestroy)
SAME(hipEventCreateWithFlags, cuEventCreate)
SAME(hipEventDestroy, cuEventDestroy_v2)
SAME(hipEventRecord, cuEventRecord)
SAME(hipEventQuery, cuEventQuery)
SAME(hipEventElapsedTime, cuEventElapsedTime)

SAME_RTC(GetErrorString, GetErrorString)
SAME_RTC(Version, Version)
SAME_RTC(CreateProgram, CreateProgram)
SAME_RTC(DestroyProgram, DestroyProgram)
SAME_RTC(CompileProgram, CompileProgram)
SAME_RTC(GetProgramLogSize, GetProgramLogSize)
SAME_RTC(GetProgramLog, GetProgramLog)
SAME_RTC(GetCodeSize, GetCUBINSize)
SAME_RTC(GetCode, GetCUBIN)
SAME_RTC(GetBitcodeSize, GetPTXSize)
SAME_RTC(GetBitcode, GetPTX)

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipDrvGetErrorName(hipError_t, const char** name) { return *name = "hipErrorMock", hipSuccess; }
hipError_t hipDriverGetVersion(int* version) {
  return *version = atoi(getenv("MOCK_DRIVER_VERSION") ?: "70125424"), hipSuccess;
}
hipError_t hipSetDevice(int gpu) { return result(gpu < 0 || gpu >= kMostGpus ? kInvalid : cuCtxSetCurrent(gpu + 1)); }
hipError_t hipDeviceEnablePeerAccess(int gpu, unsigned) { return result(cuCtxEnablePeerAccess(gpu + 1, 0)); }
hipError_t hipDeviceDisablePeerAccess(int gpu) { return result(cuCtxDisablePeerAccess(gpu + 1)); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  return strcpy(properties->gcnArchName, getenv("MOCK_ARCHITECTURE") ?: "gfx942:sramecc+:xnack-"), hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t id, int gpu) {
  std::map<int, int> in_cuda{{hipDeviceAttributeMaxThreadsPerBlock, 1}, {hipDeviceAttributeWarpSize, 10},
                             {hipDeviceAttributeMultiprocessorCount, 16},
                             {hipDeviceAttributeMaxSharedMemoryPerBlock, 97}};
  return result(cuDeviceGetAttribute(value, in_cuda[id], gpu));
}

hipError_t hipDeviceGetP2PAttribute(int* value, hipDeviceP2PAttr id, int from, int to) {
  std::map<int, int> in_cuda{{hipDevP2PAttrPerformanceRank, 1}, {hipDevP2PAttrAccessSupported, 2},
                             {hipDevP2PAttrNativeAtomicSupported, 3}, {hipDevP2PAttrHipArrayAccessSupported, 4}};
  return result(cuDeviceGetP2PAttribute(value, in_cuda.at(id), from, to));
}

// Cached memory would work here, and hide flags on real GPUs.
hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t bytes, const hipMemAllocationProp* of, u64) {
  if (of->type != hipMemAllocationTypeUncached || of->location.type != hipMemLocationTypeDevice ||
      of->requestedHandleType != hipMemHandleTypePosixFileDescriptor) {
    return result(kInvalid);
  }
  int properties[8] = {0, 0, 0, of->location.id};
  return result(cuMemCreate((Physical**)handle, bytes, properties, 0));
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  return result(kind == hipMemcpyDefault ? cuMemcpyAsync(to, (void*)from, bytes, (Stream*)stream) : kInvalid);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j,
                                 unsigned k, unsigned shared, hipStream_t stream, void** parameters, void** extra) {
  Config config{{x, y, z}, {i, j, k}, shared, (Stream*)stream, nullptr, 0};
  if (u64(x) * i >> 32) return result(kInvalid);
  return result(cuLaunchKernelEx(&config, (Function*)function, (char**)parameters, extra));
}
}
