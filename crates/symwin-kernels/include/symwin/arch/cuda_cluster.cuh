// The cluster part of sw::arch for NVIDIA GPUs. Before sm_90 every block is a cluster of its own.
#pragma once

#include <symwin/arch/cuda.cuh>

// Cluster launch control needs sm_100, and its multicast form a target such as sm_100a.
#if __CUDA_ARCH__ >= 1000 && (defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FAMILY_SPECIFIC__))
#define SW_LAUNCH_CONTROL 1
#endif

namespace sw::arch {

// Like block_shared, for the headers' own use: it never overlaps the kernel's.
template <class T>
SW_FN T& library_shared() { return block_shared<T>(); }

// The shared memory whose size the launch gave.
SW_FN Pack* dynamic_shared() {
  extern __shared__ Pack sw_dynamic_shared[];
  return sw_dynamic_shared;
}

// The `word` of another lane. Every thread of the block calls it.
SW_FN u32 shuffle(u32 word, u32 lane) { return __shfl_sync(~0u, word, lane); }

// Adds one, and goes from `last` back to zero. Gives the value before.
SW_FN u32 increment(u32* at, u32 last) { return atomicInc(at, last); }

SW_FN u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }

#if __CUDA_ARCH__ >= 900

#define SW_REGISTER(name) \
  [] { u32 value; asm("mov.u32 %0, %%" name ";" : "=r"(value)); return value; }()

SW_FN u32 cluster_rank() { return SW_REGISTER("cluster_ctarank"); }
SW_FN u32 cluster_size() { return SW_REGISTER("cluster_nctarank"); }
SW_FN u32 cluster_count() {
  return SW_REGISTER("nclusterid.x") * SW_REGISTER("nclusterid.y") * SW_REGISTER("nclusterid.z");
}
SW_FN u32 cluster_at(u32 x, u32 y, u32 z) {
  return x + SW_REGISTER("nclusterid.x") * (y + SW_REGISTER("nclusterid.y") * z);
}
SW_FN u32 cluster_index() {
  return cluster_at(SW_REGISTER("clusterid.x"), SW_REGISTER("clusterid.y"), SW_REGISTER("clusterid.z"));
}
// The index of the cluster that holds a block.
SW_FN u32 cluster_of_block(u32 x, u32 y, u32 z) {
  return cluster_at(x / SW_REGISTER("cluster_nctaid.x"), y / SW_REGISTER("cluster_nctaid.y"),
                    z / SW_REGISTER("cluster_nctaid.z"));
}

#undef SW_REGISTER

// Without `.aligned`, so that the lanes of a warp may come from different branches.
SW_FN void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
SW_FN void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
SW_FN void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The place in the shared memory of block `rank` that `at` is in this block's.
SW_FN void* map_shared(const void* at, u32 rank) {
  void* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(at), "r"(rank));
  return mapped;
}

SW_FN u32 shared_address(const void* at, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(at)), "r"(rank));
  return mapped;
}

// Orders this thread's accesses to shared memory before those of the copy engine.
SW_FN void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A meter counts the bytes that reach a block, in rounds. Here it is an mbarrier.

SW_FN void meter_init(u64* meter) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(meter)) : "memory");
  fence_async();
}

SW_FN void meter_expect(u64* meter, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(meter)), "r"(bytes) : "memory");
}

// Whether round number `round` is over, by which `total` bytes have come in all.
SW_FN bool meter_reached(u64* meter, u32 round, u32 /* total */) {
  u32 reached;
  asm volatile("{ .reg .pred p;\n"
               "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
               "selp.u32 %0, 1, 0, p; }"
               : "=r"(reached) : "r"(shared_address(meter)), "r"(round & 1) : "memory");
  return reached;
}

// Counts bytes that ordinary stores have brought to block `rank`, and releases them.
SW_FN void meter_add(u64* meter, u32 rank, u32 bytes) {
  asm volatile("fence.acq_rel.cluster;\n"
               "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;"
               ::"r"(shared_address(meter, rank)), "r"(bytes) : "memory");
}

// Starts a copy to another block. Addresses and size are multiples of 16.
SW_FN void bulk_copy(u32 rank, void* to, const void* from, u32 bytes, u64* meter) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];"
               ::"r"(shared_address(to, rank)), "r"(shared_address(from)), "r"(bytes),
                 "r"(shared_address(meter, rank)) : "memory");
}

#else

SW_FN u32 cluster_rank() { return 0; }
SW_FN u32 cluster_size() { return 1; }
SW_FN u32 cluster_count() { return gridDim.x * gridDim.y * gridDim.z; }
SW_FN u32 cluster_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
SW_FN void cluster_arrive() {}
SW_FN void cluster_arrive_relaxed() {}
SW_FN void cluster_wait() { __barrier_sync(0); }
SW_FN void* map_shared(const void* at, u32) { return const_cast<void*>(at); }
SW_FN void fence_async() {}

SW_FN void meter_init(u64* meter) { *meter = 0; }
SW_FN void meter_expect(u64*, u32) {}
SW_FN bool meter_reached(u64* meter, u32, u32 total) { return u32(atomicAdd(meter, 0)) == total; }
SW_FN void meter_add(u64* meter, u32, u32 bytes) { atomicAdd(meter, bytes); }
SW_FN void bulk_copy(u32 rank, void* to, const void* from, u32 bytes, u64* meter) {
  memcpy(to, from, bytes);
  meter_add(meter, rank, bytes);
}

#endif

#ifdef SW_LAUNCH_CONTROL

#define SW_TRY_CANCEL(form) \
  asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes" \
               form ".b128 [%0], [%1];" \
               ::"r"(shared_address(answer)), "r"(shared_address(meter)) : "memory")

SW_FN void try_cancel(Pair* answer, u64* meter) { SW_TRY_CANCEL(""); }
SW_FN void try_cancel_multicast(Pair* answer, u64* meter) { SW_TRY_CANCEL(".multicast::cluster::all"); }

#define SW_QUERY(instructions) \
  u32 value; \
  asm volatile("{ .reg .b128 answer; .reg .pred p; mov.b128 answer, {%1, %2};\n" \
               "clusterlaunchcontrol.query_cancel." instructions "; }" \
               : "=r"(value) : "l"(answer.first), "l"(answer.second)); \
  return value

SW_FN bool is_canceled(Pair answer) { SW_QUERY("is_canceled.pred.b128 p, answer; selp.u32 %0, 1, 0, p"); }
SW_FN u32 first_block_x(Pair answer) { SW_QUERY("get_first_ctaid::x.b32.b128 %0, answer"); }
SW_FN u32 first_block_y(Pair answer) { SW_QUERY("get_first_ctaid::y.b32.b128 %0, answer"); }
SW_FN u32 first_block_z(Pair answer) { SW_QUERY("get_first_ctaid::z.b32.b128 %0, answer"); }

#undef SW_TRY_CANCEL
#undef SW_QUERY

#endif

}  // namespace sw::arch
