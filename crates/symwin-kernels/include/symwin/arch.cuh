// Picks the form of sw::arch, which holds all inline assembly and every vendor condition.
// arch/cuda.cuh documents the functions; the other forms follow it.
#pragma once

// With SW_ONLY_KERNEL, a file's other kernels are left empty. So several threads can each compile one.
#ifdef SW_ONLY_KERNEL
#define SW_IS_COMPILED(kernel) sw::Named{#kernel}.is(SW_ONLY_KERNEL)
namespace sw {
struct Named {
  const char* name;
  __device__ constexpr bool is(const char* other) const { return *name == *other && (!*name || Named{name + 1}.is(other + 1)); }
};
}  // namespace sw
#else
#define SW_IS_COMPILED(kernel) true
#endif

#if defined(__HIP__)
#include <symwin/arch/hip.cuh>
#include <symwin/arch/hip_cluster.cuh>
#include <symwin/arch/hip_device.cuh>
#include <symwin/arch/hip_experts.cuh>
#include <symwin/arch/hip_rows.cuh>
#elif defined(__CUDACC__)
#include <symwin/arch/cuda.cuh>
#include <symwin/arch/cuda_cluster.cuh>
#include <symwin/arch/cuda_device.cuh>
#include <symwin/arch/cuda_experts.cuh>
#include <symwin/arch/cuda_rows.cuh>
#else
#include <symwin/arch/host.cuh>
#include <symwin/arch/host_cluster.cuh>
#include <symwin/arch/host_device.cuh>
#include <symwin/arch/host_experts.cuh>
#include <symwin/arch/host_rows.cuh>
#endif

namespace sw {

template <class To, class From>
SW_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SW_FN T least(T a, T b) { return a < b ? a : b; }

SW_FN u64 ceil_div(u64 a, u64 b) { return (a + b - 1) / b; }

}  // namespace sw
