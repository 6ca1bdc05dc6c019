// The part of sw::arch that kernels on rows of floats need, for the host.
#pragma once

#include <symwin/arch/host_cluster.cuh>

namespace sw::arch {

inline void start_copy(Pack* to, const Pack* from) { *to = *from; }
inline void await_copies() {}
inline f32 exp2(f32 x) { return __builtin_exp2f(x); }
inline f32 sqrt(f32 x) { return __builtin_sqrtf(x); }
inline f32 max(f32 a, f32 b) { return __builtin_fmaxf(a, b); }

}  // namespace sw::arch
