// The part of sw::arch that kernels on rows of floats need, for AMD's GPUs.
#pragma once

#include <symwin/arch/hip_cluster.cuh>

namespace sw::arch {

SW_FN void start_copy(Pack* to, const Pack* from) { *to = load(from); }
SW_FN void await_copies() {}
SW_FN f32 exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
SW_FN f32 sqrt(f32 x) { return __builtin_sqrtf(x); }
SW_FN f32 max(f32 a, f32 b) { return __builtin_fmaxf(a, b); }

}  // namespace sw::arch
