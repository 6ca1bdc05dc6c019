// Launches FlashInfer's all-reduce and fused norm, and vLLM's all-reduce, for sglang_kernels.py. The
// sources of both are in FlashInfer's wheel.
#include <cuda_runtime.h>

// FlashInfer sizes its grids for a whole GPU, and the ranks here share one. It asks only once.
static int share_of_sms;
static cudaError_t attribute_of_share(int* value, cudaDeviceAttr attribute, int device) {
  if (attribute != cudaDevAttrMultiProcessorCount) return cudaDeviceGetAttribute(value, attribute, device);
  return *value = share_of_sms, cudaSuccess;
}
#define cudaDeviceGetAttribute attribute_of_share

#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

namespace fusion = flashinfer::trtllm_allreduce_fusion;
using Pattern = fusion::AllReduceFusionPattern;

struct Call {
  int is_one_shot, rank, ranks, sms, count, hidden;
  // `table` has the addresses of FlashInfer's workspace, or those of vLLM's inputs.
  void *input, *output, *residual, *weight, *table, *stream;
  vllm::Signal* signals[8];
};

// With programmatic dependent launch and sums in float32, as vLLM calls it.
template <Pattern kPattern, int N>
int launch_flashinfer(const Call& call) {
  fusion::AllReduceFusionParams<__nv_bfloat16> parameters{};
  parameters.nranks = N, parameters.rank = call.rank;
  parameters.size = call.count, parameters.hidden_dim = call.hidden;
  parameters.workspace = (void**)call.table;
  parameters.allreduce_in = call.input, parameters.allreduce_out = parameters.norm_out = call.output;
  parameters.residual_in = parameters.residual_out = call.residual;
  parameters.rms_gamma = call.weight, parameters.rms_eps = 1e-6f;
  parameters.use_oneshot = call.is_one_shot;
  parameters.stream = cudaStream_t(call.stream);
  parameters.pattern = kPattern;
  return fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, N, true>(parameters, true);
}

template <Pattern kPattern>
int launch_flashinfer(const Call& call) {
  share_of_sms = call.sms;
  return call.ranks == 2   ? launch_flashinfer<kPattern, 2>(call)
         : call.ranks == 4 ? launch_flashinfer<kPattern, 4>(call)
                           : launch_flashinfer<kPattern, 8>(call);
}

template <int N>
int launch_vllm(const Call& call) {
  constexpr int kThreads = 512;
  const int vectors = call.count / 8;
  const int blocks = std::min({vllm::kMaxBlocks, call.sms, (vectors + kThreads - 1) / kThreads});
  vllm::RankSignals signals;
  std::copy_n(call.signals, 8, signals.signals);
  auto kernel = call.is_one_shot ? vllm::cross_device_reduce_1stage<nv_bfloat16, N>
                                 : vllm::cross_device_reduce_2stage<nv_bfloat16, N>;
  kernel<<<blocks, kThreads, 0, cudaStream_t(call.stream)>>>(
      (vllm::RankData*)call.table, signals, call.signals[call.rank], (nv_bfloat16*)call.output,
      call.rank, vectors);
  return cudaGetLastError();
}

extern "C" int flashinfer_all_reduce(const Call* call) {
  return call->weight ? launch_flashinfer<Pattern::kARResidualRMSNorm>(*call)
                      : launch_flashinfer<Pattern::kAllReduce>(*call);
}

extern "C" int vllm_all_reduce(const Call* call) {
  return call->ranks == 2 ? launch_vllm<2>(*call) : call->ranks == 4 ? launch_vllm<4>(*call) : launch_vllm<8>(*call);
}
