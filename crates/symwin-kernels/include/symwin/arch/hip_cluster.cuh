// The cluster part of sw::arch for AMD's GPUs, where every block is a cluster of its own.
#pragma once

#include <symwin/arch/hip.cuh>

namespace sw::arch {

template <class T>
SW_FN T& library_shared() { return block_shared<T>(); }

SW_FN Pack* dynamic_shared() {
  extern __shared__ Pack sw_dynamic_shared[];
  return sw_dynamic_shared;
}

SW_FN u32 shuffle(u32 word, u32 lane) { return __builtin_amdgcn_ds_bpermute(lane % kLanes * 4, word); }
SW_FN u32 increment(u32* at, u32 last) { return atomicInc(at, last); }

SW_FN u32 cluster_rank() { return 0; }
SW_FN u32 cluster_size() { return 1; }
SW_FN u32 cluster_count() { return gridDim.x * gridDim.y * gridDim.z; }
SW_FN u32 cluster_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
SW_FN void cluster_arrive() {}
SW_FN void cluster_arrive_relaxed() {}
SW_FN void cluster_wait() { block_sync(); }
SW_FN void* map_shared(const void* at, u32) { return const_cast<void*>(at); }
SW_FN void fence_async() {}

SW_FN void meter_init(u64* meter) { *meter = 0; }
SW_FN void meter_expect(u64*, u32) {}
SW_FN bool meter_reached(u64* meter, u32, u32 total) {
  return u32(__hip_atomic_load(meter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP)) == total;
}
SW_FN void meter_add(u64* meter, u32, u32 bytes) {
  __hip_atomic_fetch_add(meter, bytes, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
}
SW_FN void bulk_copy(u32 rank, void* to, const void* from, u32 bytes, u64* meter) {
  __builtin_memcpy(to, from, bytes);
  meter_add(meter, rank, bytes);
}

}  // namespace sw::arch
