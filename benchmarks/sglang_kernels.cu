// Launches SGLang's all-reduce kernels, from the sources in its wheel, for sglang_kernels.py.
#include <distributed/custom_all_reduce.cuh>

using namespace sglang;

enum Algorithm { kOneShotPush, kTwoShotPush, kOneShotPull, kTwoShotPull };

struct Call {
  int algorithm, rank, ranks, blocks, threads, vectors, slot_bytes;
  void *input, *output, *counter, *inputs, *stream;
  uint8_t *slots[8], *semaphores[8];
};

// With programmatic dependent launch, as the engine has it.
template <class Parameters>
int start(const Call& call, void (*kernel)(Parameters), Parameters parameters) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{dim3(call.blocks), dim3(call.threads), 0, cudaStream_t(call.stream), &early, 1};
  return cudaLaunchKernelEx(&config, kernel, parameters);
}

template <uint32_t N>
int launch(const Call& call) {
  const uint32_t vectors = call.vectors, rank = call.rank;
  auto counter = (device::distributed::EpochCounter*)call.counter;
  AllReducePushParams<N> push{call.input, call.output, vectors, rank, {{}, counter, nullptr, uint32_t(call.slot_bytes)}};
  AllReducePullParams<N> pull{call.output, vectors, rank, (void* const*)call.inputs, {}};
  for (uint32_t peer = 0; peer < N; ++peer) {
    push.ws.workspaces[peer] = call.slots[peer];
    pull.ws.semaphores[peer] = (device::distributed::Semaphore*)call.semaphores[peer];
  }
  using Registered = LoadStoreImpl<device::AlignedVector<packed_t<bf16_t>, 4>, N, true>;
  switch (call.algorithm) {
    case kOneShotPush: return start(call, all_reduce_1shot_push_kernel<bf16_t, N, true>, push);
    case kTwoShotPush: return start(call, all_reduce_2shot_push_kernel<bf16_t, N, true>, push);
    case kOneShotPull: return start(call, all_reduce_1shot_pull_kernel<Registered, bf16_t, N, true>, pull);
    default: return start(call, all_reduce_2shot_pull_kernel<Registered, bf16_t, N, true>, pull);
  }
}

extern "C" int all_reduce(const Call* call) {
  return call->ranks == 2 ? launch<2>(*call) : call->ranks == 4 ? launch<4>(*call) : launch<8>(*call);
}
