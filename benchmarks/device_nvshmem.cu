// NVSHMEM's side of device.py, which builds this into a library and loads it beside symwin.
#include <nvshmem.h>
#include <nvshmemx.h>

#include <vector>

struct Place {
  int *outbox, *inbox;
  uint64_t* ready;
};
static std::vector<Place> places;
static uint64_t sent;

// `form` picks among NVSHMEM's ways to make the same call. The fastest counts.
__global__ void ping_pong(int* outbox, int* inbox, uint64_t* ready, uint64_t first, int count, int rounds, int form) {
  int me = nvshmem_my_pe(), op = form % 2 ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET;
  for (uint64_t round = first + 1; round <= first + rounds; ++round) {
    auto wait = [&] {
      if (threadIdx.x == 0) nvshmem_signal_wait_until(ready, NVSHMEM_CMP_GE, round);
      __syncthreads();
    };
    uint64_t value = form % 2 ? 1 : round;
    if (me == 1) wait();
    if (form / 2) nvshmemx_int_put_signal_nbi_block(inbox, outbox, count, ready, value, op, 1 - me);
    else nvshmemx_int_put_signal_block(inbox, outbox, count, ready, value, op, 1 - me);
    if (me == 0) wait();
  }
}

__global__ void barriers(int rounds, int form) {
  for (int round = 0; round < rounds; ++round) {
    if (form == 0) nvshmemx_barrier_all_block();
    else if (threadIdx.x < 32) nvshmemx_barrier_all_warp();
  }
}

extern "C" {

int id_bytes() { return sizeof(nvshmemx_uniqueid_t); }
int make_id(nvshmemx_uniqueid_t* id) {
  nvshmemx_uniqueid_t fresh = NVSHMEMX_UNIQUEID_INITIALIZER;
  return *id = fresh, nvshmemx_get_uniqueid(id);
}

int start(nvshmemx_uniqueid_t* id, int rank, int size, int device, const int* values, int count, int place_count) {
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  cudaSetDevice(device);
  nvshmemx_set_attr_uniqueid_args(rank, size, id, &attributes);
  if (int code = nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes)) return code;
  auto zeros = [&] { return nvshmem_calloc(count, sizeof(int)); };
  for (int i = 0; i < place_count; ++i) {
    places.push_back({(int*)zeros(), (int*)zeros(), (uint64_t*)zeros()});
    if (int code = cudaMemcpy(places[i].outbox, values, count * sizeof(int), cudaMemcpyDefault)) return code;
  }
  return 0;
}

int launch_ping_pong(int threads, int form, int count, int rounds) {
  for (Place& at : places) ping_pong<<<1, threads>>>(at.outbox, at.inbox, at.ready, sent, count, rounds, form);
  return sent += rounds, cudaGetLastError();
}

int launch_barriers(int threads, int form, int rounds) {
  for (size_t i = 0; i < places.size(); ++i) barriers<<<1, threads>>>(rounds, form);
  return cudaGetLastError();
}

int read_inbox(int* to, int count) { return cudaMemcpy(to, places.back().inbox, count * sizeof(int), cudaMemcpyDefault); }
int stop() { return nvshmem_finalize(), 0; }
}
