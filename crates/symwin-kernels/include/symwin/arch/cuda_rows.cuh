// The part of sw::arch that kernels on rows of floats need, for NVIDIA GPUs.
#pragma once

#include <symwin/arch/cuda_cluster.cuh>

namespace sw::arch {

// Starts a copy from global to shared memory, which takes no registers while it is in flight.
SW_FN void start_copy(Pack* to, const Pack* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Waits for the copies that this thread has started.
SW_FN void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#if __CUDA_ARCH__ >= 900

// Makes a meter, and arrives at the cluster's barrier, publishing nothing else. The block calls it.
SW_FN void open_meter(u64* meter) {
  if (thread_index() == 0) {
    meter_init(meter);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  cluster_arrive_relaxed();
}

// A store to block `rank` that its meter counts. It needs no fence.

#define SW_STORE_METERED(Bits, type, constraint) \
  SW_FN void store_metered(u32 rank, Bits* at, Bits value, u64* meter) { \
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type " [%0], %1, [%2];" \
                 ::"r"(shared_address(at, rank)), constraint(value), "r"(shared_address(meter, rank)) \
                 : "memory"); \
  }

SW_STORE_METERED(u32, "b32", "r")
SW_STORE_METERED(u64, "b64", "l")

#undef SW_STORE_METERED

#endif

// Within two units in the last place. A subnormal result is zero.
SW_FN f32 exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SW_FN f32 sqrt(f32 x) { return __fsqrt_rn(x); }
// The greater, where a NaN loses.
SW_FN f32 max(f32 a, f32 b) { return fmaxf(a, b); }

// Rounds two values in one instruction, with the bits of narrow().

#define SW_NARROW_TWO(T, Bits, constraint, instruction) \
  SW_FN void narrow_two(const f32* wide, T* x) { \
    Bits two; \
    asm(instruction " %0, %2, %1;" : constraint(two) : "f"(wide[0]), "f"(wide[1])); \
    memcpy(x, &two, sizeof two); \
  }

SW_NARROW_TWO(f16, u32, "=r", "cvt.rn.f16x2.f32")
SW_NARROW_TWO(bf16, u32, "=r", "cvt.rn.bf16x2.f32")
#if __CUDA_ARCH__ >= 890
SW_NARROW_TWO(f8e4m3, u16, "=h", "cvt.rn.satfinite.e4m3x2.f32")
#endif

#undef SW_NARROW_TWO

}  // namespace sw::arch
