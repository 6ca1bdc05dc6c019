// The real UCX, posing as one that reaches the GPUs of the mock of HIP, or else of CUDA. Their memory
// is host memory, so this only checks that each buffer is declared as what it is, and passes it on
// as the host's. As the real one does, it maps the ordinary CUDA memory of another process on request.
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>
#include <ucp/api/ucp.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#define REAL(name) ((decltype(&name))dlsym(RTLD_NEXT, #name))

static const char* const kHip = getenv("SYMWIN_HIP_LIBRARY");
static const ucs_memory_type_t kGpuMemory = kHip ? UCS_MEMORY_TYPE_ROCM : UCS_MEMORY_TYPE_CUDA;

static void* driver(const char* name) { return dlsym(dlopen(kHip ?: getenv("SYMWIN_CUDA_LIBRARY"), RTLD_NOW), name); }

// What goes in front of the real key. The base is zero for memory that cannot be mapped.
struct IpcHandle { char bytes[64]; };
struct Export { IpcHandle handle; uint64_t base, mapped; pid_t pid; };
// By the handle of a registration or of an unpacked key. They are never destroyed, as UCX may run at exit.
static auto& exports = *new std::map<void*, Export>;
static std::mutex exports_mutex;

static std::atomic<int> accesses;
// How many puts and gets UCX has been given.
extern "C" int mock_accesses() { return accesses; }

static bool is_declared_truly(const void* address, size_t bytes, ucs_memory_type_t declared) {
  constexpr int kDeviceOrdinal = 9;
  static auto ask = (int (*)(int*, int, const void*))driver(kHip ? "hipPointerGetAttribute" : "cuPointerGetAttribute");
  int gpu;
  return !bytes || declared == (ask(&gpu, kDeviceOrdinal, address) ? UCS_MEMORY_TYPE_HOST : kGpuMemory);
}

template <class Call>
static ucs_status_ptr_t as_host(const void* address, size_t bytes, ucp_request_param_t request, Call call) {
  if (!is_declared_truly(address, bytes, request.memory_type)) return UCS_STATUS_PTR(UCS_ERR_INVALID_ADDR);
  request.memory_type = UCS_MEMORY_TYPE_HOST;
  return call(&request);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t* attributes) {
  ucs_status_t status = REAL(ucp_context_query)(context, attributes);
  return attributes->memory_types |= 1 << kGpuMemory, status;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t* given, ucp_mem_h* handle) {
  if (!is_declared_truly(given->address, given->length, given->memory_type)) return UCS_ERR_INVALID_ADDR;
  ucp_mem_map_params_t range{.field_mask = given->field_mask, .address = given->address, .length = given->length};
  Export own{.pid = getpid()};
  if (given->memory_type == UCS_MEMORY_TYPE_CUDA && !((int (*)(IpcHandle*, void*))driver("cuIpcGetMemHandle"))(&own.handle, given->address)) {
    size_t bytes;
    ((int (*)(uint64_t*, size_t*, void*))driver("cuMemGetAddressRange_v2"))(&own.base, &bytes, given->address);
  }
  ucs_status_t status = REAL(ucp_mem_map)(context, &range, handle);
  return std::lock_guard(exports_mutex), exports[*handle] = own, status;
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h handle, void** packed, size_t* bytes) {
  void* real;
  if (ucs_status_t status = REAL(ucp_rkey_pack)(context, handle, &real, bytes)) return status;
  auto front = (Export*)(*packed = malloc(sizeof(Export) + *bytes));
  memcpy(front + 1, real, *bytes), *bytes += sizeof(Export), REAL(ucp_rkey_buffer_release)(real);
  return std::lock_guard(exports_mutex), *front = exports[handle], UCS_OK;
}

void ucp_rkey_buffer_release(void* packed) { free(packed); }

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h peer, const void* packed, ucp_rkey_h* key) {
  if (ucs_status_t status = REAL(ucp_ep_rkey_unpack)(peer, (const char*)packed + sizeof(Export), key)) return status;
  return std::lock_guard(exports_mutex), memcpy(&exports[*key], packed, sizeof(Export)), UCS_OK;
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h key, uint64_t address, void** mapped) {
  std::lock_guard lock(exports_mutex);
  Export& theirs = exports[key];
  if (!theirs.base || theirs.pid == getpid()) return UCS_ERR_UNREACHABLE;
  auto open = (int (*)(uint64_t*, IpcHandle, unsigned))driver("cuIpcOpenMemHandle_v2");
  if (!theirs.mapped && open(&theirs.mapped, theirs.handle, 1)) return UCS_ERR_UNREACHABLE;
  return *mapped = (void*)(theirs.mapped + address - theirs.base), UCS_OK;
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h peer, unsigned id, const void* header, size_t header_bytes,
                                 const void* data, size_t bytes, const ucp_request_param_t* request) {
  return as_host(data, bytes, *request,
                 [&](auto* host) { return REAL(ucp_am_send_nbx)(peer, id, header, header_bytes, data, bytes, host); });
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void* offer, void* data, size_t bytes,
                                      const ucp_request_param_t* request) {
  return as_host(data, bytes, *request,
                 [&](auto* host) { return REAL(ucp_am_recv_data_nbx)(worker, offer, data, bytes, host); });
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h peer, const void* data, size_t bytes, uint64_t to, ucp_rkey_h key,
                             const ucp_request_param_t* request) {
  ++accesses;
  return as_host(data, bytes, *request, [&](auto* host) { return REAL(ucp_put_nbx)(peer, data, bytes, to, key, host); });
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h peer, void* data, size_t bytes, uint64_t from, ucp_rkey_h key,
                             const ucp_request_param_t* request) {
  ++accesses;
  return as_host(data, bytes, *request, [&](auto* host) { return REAL(ucp_get_nbx)(peer, data, bytes, from, key, host); });
}
