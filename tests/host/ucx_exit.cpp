// The real UCX, with slow calls of the kind that need no worker. It aborts if one of them is under
// way when the libraries' destructors run, or begins afterwards.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <atomic>

#define SLOWLY(name, ...) (Call(#name), ((decltype(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__))

constexpr int kCallMicroseconds = 50'000;
static std::atomic<int> under_way;
static std::atomic<bool> is_unloaded;

struct Call {
  explicit Call(const char* name) {
    ++under_way;
    if (is_unloaded) fprintf(stderr, "%s came after UCX's destructors\n", name), abort();
    usleep(kCallMicroseconds);
  }
  ~Call() { --under_way; }
};

__attribute__((destructor)) static void unload() {
  is_unloaded = true;
  if (under_way) fprintf(stderr, "a thread is inside UCX during its destructors\n"), abort();
  usleep(4 * kCallMicroseconds);
}

ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t* params, const ucp_config_t* config,
                              ucp_context_h* context) {
  return SLOWLY(ucp_init_version, major, minor, params, config, context);
}

void ucp_cleanup(ucp_context_h context) { SLOWLY(ucp_cleanup, context); }

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t* params, ucp_worker_h* worker) {
  return SLOWLY(ucp_worker_create, context, params, worker);
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memory) { return SLOWLY(ucp_mem_unmap, context, memory); }
