// sw::arch for NVIDIA GPUs, sm_80 and newer.
#pragma once

#include <symwin/types.cuh>

#define SW_FN __device__ __forceinline__
#define SW_COLD __device__ __noinline__
#define SW_UNROLL _Pragma("unroll")
#define SW_UNROLL_8 _Pragma("unroll 8")
#define SW_NO_UNROLL _Pragma("unroll 1")
// Declares a kernel whose one parameter, `name`, is read in place and never copied.
#define SW_KERNEL(kernel, max_threads, Parameter, name) \
  static SW_FN void kernel##_lane(const Parameter&); \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) kernel(const __grid_constant__ Parameter parameter) { \
    if constexpr (SW_IS_COMPILED(kernel)) kernel##_lane(parameter); \
  } \
  static SW_FN void kernel##_lane(const Parameter& name)

namespace sw::arch {

constexpr u32 kLanes = 32;
// How often a waiter polls between looks at the clock: about a millisecond's worth.
constexpr u32 kPollsPerCheck = 4096;

// The library's own blocks have one dimension, and say so.
#ifdef SW_FLAT_BLOCKS
SW_FN u32 thread_index() { return threadIdx.x; }
SW_FN u32 thread_count() { return blockDim.x; }
#else
SW_FN u32 thread_index() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
SW_FN u32 thread_count() { return blockDim.x * blockDim.y * blockDim.z; }
#endif
SW_FN u32 block_index() { return blockIdx.x; }
SW_FN u32 block_count() { return gridDim.x; }
SW_FN void block_sync() { __syncthreads(); }
SW_FN bool block_all(bool value) { return __syncthreads_and(value); }

// The block's one T in shared memory, uninitialised.
template <class T>
SW_FN T& block_shared() {
  __shared__ T value;
  return value;
}

SW_FN u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The position of the highest set bit.
SW_FN u32 log2(u32 value) { return 31 - __clz(value); }

// A kernel that is launched to overlap with the end of the one before it calls this before it
// touches memory. In any other kernel it does nothing.
SW_FN void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Called by a whole warp. Once all its lanes have agreed in every block that has not ended, the stream's
// next kernel may be placed on the GPU.
SW_FN void admit_next_kernel(bool agrees) {
#if __CUDA_ARCH__ >= 900
  if (__all_sync(~0u, agrees)) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Says that an address is not in shared or local memory.
SW_FN char* global(char* at) { return __builtin_assume(__isGlobal(at)), at; }

// Begins to bring a line of this GPU's memory into the L2. It orders nothing and reads no value.
SW_FN void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Called between polls.
SW_FN void relax() {}

// Ordered accesses. All have system scope, since the other side may be another GPU or the host.

SW_FN u64 load_relaxed(const u64* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

// The value must be used. Otherwise ptxas 13.0 drops the load together with any condition around it, and
// leaves the invalidation of the L1 under whatever that predicate's register holds.
[[nodiscard]] SW_FN u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

SW_FN void store_relaxed(u64* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

SW_FN void store_release(u64* at, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

SW_FN Pair load_relaxed(const Pair* at) {
  Pair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.first), "=l"(pair.second) : "l"(at) : "memory");
  return pair;
}

[[nodiscard]] SW_FN Pair load_acquire(const Pair* at) {
  Pair pair;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.first), "=l"(pair.second) : "l"(at) : "memory");
  return pair;
}

SW_FN void store_relaxed(Pair* at, Pair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
               ::"l"(at), "l"(pair.first), "l"(pair.second) : "memory");
}

SW_FN void store_release(Pair* at, Pair pair) {
  asm volatile("st.release.sys.global.v2.u64 [%0], {%1, %2};"
               ::"l"(at), "l"(pair.first), "l"(pair.second) : "memory");
}

// Publishes what *earlier kernels* of a stream did in this GPU's own memory. That is in its L2 by now,
// where peers read it, so the store needs no fence. What they stored in a peer needs a release.
SW_FN void store_started(Pair* at, Pair pair) { store_relaxed(at, pair); }

// After a block's sync, says that it has made its last access, without waiting for a fence. Its
// loads are done by then, but a reader must call let_stores_land() before it overwrites its stores.
SW_FN void store_finished(u64* at, u64 value) { store_relaxed(at, value); }

SW_FN void let_stores_land() {
  for (u64 start = clock_ns(); clock_ns() - start < 100'000;) {}
  asm volatile("fence.sc.sys;" ::: "memory");
}

// Read-modify-write, only on this GPU's own memory: a peer over PCIe may lack atomics.

SW_FN u64 exchange(u64* at, u64 value) {
  asm volatile("atom.acq_rel.sys.global.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(at) : "memory");
  return value;
}

SW_FN void add_relaxed(u64* at, u64 value) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

SW_FN void store_if_zero(u64* at, u64 value) {
  asm volatile("atom.acq_rel.sys.global.cas.b64 %0, [%1], 0, %0;"
               : "+l"(value) : "l"(at) : "memory");
}

// Plain 16-byte accesses. They never use the read-only cache, so a peer may have written the data.

SW_FN Pack load(const Pack* at) {
  Pack p;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
               : "l"(at) : "memory");
  return p;
}

SW_FN void store(Pack* at, Pack p) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(at), "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]), "r"(p.word[3])
               : "memory");
}

// The same for data that is used once, which should be the first to leave the cache.

SW_FN Pack load_once(const Pack* at) {
  Pack p;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
               : "l"(at) : "memory");
  return p;
}

SW_FN void store_once(Pack* at, Pack p) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(at), "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]), "r"(p.word[3])
               : "memory");
}

// Conversions that the hardware has. symwin/float.cuh holds the portable forms, with the same bits.

SW_FN f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

SW_FN void narrow(f32 wide, f16& x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x.bits) : "f"(wide)); }
SW_FN void narrow(f32 wide, bf16& x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(x.bits) : "f"(wide)); }

#if __CUDA_ARCH__ >= 890
SW_FN f32 widen(f8e4m3 x) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(x.bits)));
  return widen(f16{u16(halves)});
}

SW_FN f32 widen(f8e5m2 x) { return widen(f16{u16(x.bits << 8)}); }

SW_FN void narrow(f32 wide, f8e4m3& x) {
  u16 two;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(two) : "f"(wide));
  x.bits = u8(two);
}

SW_FN void narrow(f32 wide, f8e5m2& x) {
  u16 two;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(two) : "f"(wide));
  x.bits = u8(two);
}
#endif

}  // namespace sw::arch
