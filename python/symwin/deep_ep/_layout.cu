// `get_dispatch_layout` in one launch. Block 0 finds each token's ranks, and each further block counts
// the choices of kBins experts. So every output has one writer, and none has to be zeroed first.
constexpr int kBins = 1024;

// `share` experts are on each of at most 64 ranks.
struct Sizes {
  long long tokens;
  int top_k, experts, share, ranks;
};

extern "C" __global__ void __launch_bounds__(1024)
    dispatch_layout(const long long* __restrict__ ids, int* for_ranks, int* for_experts, bool* is_in_rank, Sizes n) {
  __shared__ int tallies[kBins];
  for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) tallies[bin] = 0;
  __syncthreads();

  if (blockIdx.x == 0) {
    for (long long token = threadIdx.x; token < n.tokens; token += blockDim.x) {
      unsigned long long ranks = 0;
#pragma unroll 8
      for (int k = 0; k < n.top_k; ++k) {
        long long id = ids[token * n.top_k + k];
        if (id >= 0 && id < n.experts) ranks |= 1ull << unsigned(id) / unsigned(n.share);
      }
      for (int rank = 0; rank < n.ranks; ++rank) {
        bool goes = ranks >> rank & 1;
        is_in_rank[token * n.ranks + rank] = goes;
        if (goes) atomicAdd(&tallies[rank], 1);
      }
    }
    __syncthreads();
    for (int rank = threadIdx.x; rank < n.ranks; rank += blockDim.x) for_ranks[rank] = tallies[rank];
    return;
  }

  int first = (blockIdx.x - 1) * kBins, end = first + kBins < n.experts ? first + kBins : n.experts;
#pragma unroll 8
  for (long long choice = threadIdx.x; choice < n.tokens * n.top_k; choice += blockDim.x) {
    long long id = ids[choice];
    if (id >= first && id < end) atomicAdd(&tallies[id - first], 1);
  }
  __syncthreads();
  for (int id = first + threadIdx.x; id < end; id += blockDim.x) for_experts[id] = tallies[id - first];
}
