// sw::arch for AMD's gfx90a and gfx942. It has been compiled, and has never run.
#pragma once

#include <symwin/types.cuh>

#ifndef __HIPCC_RTC__
#include <hip/hip_runtime.h>
#endif

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx90a__) && !defined(__gfx942__)
#error "symwin needs gfx90a or gfx942"
#endif

#define SW_FN __device__ inline __attribute__((always_inline))
#define SW_COLD __device__ inline __attribute__((noinline))
#define SW_UNROLL _Pragma("unroll")
#define SW_UNROLL_8 _Pragma("unroll 8")
#define SW_NO_UNROLL _Pragma("unroll 1")
// The parameter is read where the launch put it. Its name in the signature would be a copy in
// private memory, as soon as a cold function took its address.
#define SW_KERNEL(kernel, max_threads, Parameter, name) \
  static SW_FN void kernel##_lane(const Parameter&); \
  extern "C" __global__ void __launch_bounds__(max_threads) kernel(const Parameter) { \
    if constexpr (SW_IS_COMPILED(kernel)) kernel##_lane(*(const Parameter*)__builtin_amdgcn_kernarg_segment_ptr()); \
  } \
  static SW_FN void kernel##_lane(const Parameter& name)

namespace sw::arch {

constexpr u32 kLanes = 64;
constexpr u32 kPollsPerCheck = 1024;

#ifdef SW_FLAT_BLOCKS
SW_FN u32 thread_index() { return threadIdx.x; }
SW_FN u32 thread_count() { return blockDim.x; }
#else
SW_FN u32 thread_index() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
SW_FN u32 thread_count() { return blockDim.x * blockDim.y * blockDim.z; }
#endif
SW_FN u32 block_index() { return blockIdx.x; }
SW_FN u32 block_count() { return gridDim.x; }

// A barrier alone lets a wavefront's stores stay in flight, where another wavefront's release at
// system scope would not cover them.
SW_FN void await_own_accesses() { asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)" ::: "memory"); }
SW_FN void block_sync() { await_own_accesses(), __syncthreads(); }
SW_FN bool block_all(bool value) { return await_own_accesses(), __syncthreads_and(value); }

template <class T>
SW_FN T& block_shared() {
  __shared__ T value;
  return value;
}

// The real-time counter, which runs at 100 MHz on gfx942 and at 25 MHz on gfx90a.
SW_FN u64 clock_ns() {
#ifdef __gfx90a__
  return __builtin_amdgcn_s_memrealtime() * 40;
#else
  return __builtin_amdgcn_s_memrealtime() * 10;
#endif
}

SW_FN u32 log2(u32 value) { return 31 - __builtin_clz(value); }
SW_FN void await_earlier_kernels() {}
SW_FN void admit_next_kernel(bool) {}
SW_FN char* global(char* at) { return at; }
SW_FN void prefetch(const void*) {}
SW_FN void relax() { __builtin_amdgcn_s_sleep(1); }

// An address that the compiler knows to be in global memory.
template <class T>
SW_FN auto global(T* at) { return (__attribute__((address_space(1))) T*)at; }

// The compiler's plain atomics have system scope.

SW_FN u64 load_relaxed(const u64* at) { return __atomic_load_n(global(at), __ATOMIC_RELAXED); }
[[nodiscard]] SW_FN u64 load_acquire(const u64* at) { return __atomic_load_n(global(at), __ATOMIC_ACQUIRE); }
SW_FN void store_relaxed(u64* at, u64 value) { __atomic_store_n(global(at), value, __ATOMIC_RELAXED); }
SW_FN void store_release(u64* at, u64 value) { __atomic_store_n(global(at), value, __ATOMIC_RELEASE); }

SW_FN Pair load_relaxed(const Pair* at) { return {load_relaxed(&at->first), load_relaxed(&at->second)}; }
[[nodiscard]] SW_FN Pair load_acquire(const Pair* at) {
  Pair pair = load_relaxed(at);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
  return pair;
}
SW_FN void store_relaxed(Pair* at, Pair pair) {
  store_relaxed(&at->first, pair.first);
  store_relaxed(&at->second, pair.second);
}
SW_FN void store_release(Pair* at, Pair pair) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  store_relaxed(at, pair);
}

// A kernel may end with a release that reaches only its own GPU, so these two are real releases.
SW_FN void store_started(Pair* at, Pair pair) { store_release(at, pair); }
SW_FN void store_finished(u64* at, u64 value) { store_release(at, value); }
SW_FN void let_stores_land() {}

SW_FN u64 exchange(u64* at, u64 value) { return __atomic_exchange_n(global(at), value, __ATOMIC_ACQ_REL); }
SW_FN void add_relaxed(u64* at, u64 value) { __atomic_fetch_add(global(at), value, __ATOMIC_RELAXED); }
SW_FN void store_if_zero(u64* at, u64 value) {
  u64 zero = 0;
  __atomic_compare_exchange_n(global(at), &zero, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

using Vector = u32 __attribute__((ext_vector_type(4), may_alias));

SW_FN Pack load(const Pack* at) { return __builtin_bit_cast(Pack, *global((const Vector*)at)); }
SW_FN void store(Pack* at, Pack pack) { *global((Vector*)at) = __builtin_bit_cast(Vector, pack); }
SW_FN Pack load_once(const Pack* at) {
  return __builtin_bit_cast(Pack, __builtin_nontemporal_load(global((const Vector*)at)));
}
SW_FN void store_once(Pack* at, Pack pack) {
  __builtin_nontemporal_store(__builtin_bit_cast(Vector, pack), global((Vector*)at));
}

// Narrowing and fp8 take the portable forms: the hardware's NaNs and its fp8 formats differ.
SW_FN f32 widen(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }

}  // namespace sw::arch
