// Softmax and RMSNorm of rows of SW_TYPE. A cluster takes a row, and each of its blocks a share,
// which it keeps in shared memory while the cluster reduces. So the row is read once; only what
// shared memory cannot hold is read again. A thread alone touches its packs, in every step.
#include <symwin/cluster.cuh>

#include "buffer.cuh"
#include "matrix.cuh"

using namespace sw;
using namespace sw::collective;
using namespace sw::rows;

// src/rows.rs mirrors it.
struct RowLaunch {
  u64 rows, length;
  // The packs of a row, those of each block, and those that its shared memory holds.
  u32 packs, share, held;
  f32 eps;
  Matrix input, output, weight;
};

namespace {

using T = SW_TYPE;
constexpr u32 kWidth = Piece<T>::kWidth;
using Wide = Piece<f32, kWidth>;
constexpr u32 kDepth = 4;

struct Softmax {
  // The sum of exp(x - most) over some elements. `most` starts finite, so that -inf adds nothing.
  struct Total { f32 most, sum; };
  static SW_FN Total nothing() { return {-3.402823466e38f, 0}; }
  static constexpr u32 kPadding = 0xff800000;  // -inf
  static constexpr bool kWeighted = false;

  static SW_FN f32 exp(f32 x) { return arch::exp2(x * 1.442695041f); }

  static SW_FN Total add(Total total, const Wide& x) {
    f32 most = total.most, sum = 0;
    SW_UNROLL for (f32 value : x.at) most = arch::max(most, value);
    SW_UNROLL for (f32 value : x.at) sum += exp(value - most);
    return {most, total.sum * exp(total.most - most) + sum};
  }
  static SW_FN Total combine(Total a, Total b) {
    f32 most = arch::max(a.most, b.most);
    return {most, a.sum * exp(a.most - most) + b.sum * exp(b.most - most)};
  }

  f32 most, scale;
  SW_FN Softmax(Total total, const RowLaunch&) : most(total.most), scale(1 / total.sum) {}
  SW_FN f32 apply(f32 x, f32) const { return exp(x - most) * scale; }
};

struct RmsNorm {
  using Total = f32;
  static SW_FN Total nothing() { return 0; }
  static constexpr u32 kPadding = 0;
  static constexpr bool kWeighted = true;

  static SW_FN Total add(Total total, const Wide& x) {
    f32 sum = 0;
    SW_UNROLL for (f32 value : x.at) sum += value * value;
    return total + sum;
  }
  static SW_FN Total combine(Total a, Total b) { return a + b; }

  f32 scale;
  SW_FN RmsNorm(Total total, const RowLaunch& launch)
      : scale(1 / arch::sqrt(total / f32(launch.length) + launch.eps)) {}
  SW_FN f32 apply(f32 x, f32 weight) const { return x * scale * weight; }
};

template <class Norm, Fit fit>
SW_FN void normalize(const RowLaunch& launch) {
  using Total = typename Norm::Total;
  Cluster cluster;
  Block block;
  u32 start = least(cluster.rank() * launch.share, launch.packs), step = block.size();
  u32 end = least(start + launch.share, launch.packs), kept = least(start + launch.held, end);
  u32 first = start + block.index();
  Pack* held = arch::dynamic_shared();
  T padding;
  sw::narrow(bit_cast<f32>(Norm::kPadding), padding);
  Row<T, fit> weight(launch.weight, 0, launch.length);
  arch::await_earlier_kernels();

  SW_NO_UNROLL for (u64 row = cluster.index(); row < launch.rows; row += cluster.count()) {
    Row<T, fit> input(launch.input, row, launch.length), output(launch.output, row, launch.length);
    auto load = [&](u32 i) { return i < kept ? held[i - start] : input.load(i, padding); };
    for (u32 i = first; i < kept; i += step) input.fetch(i, &held[i - start], padding);
    arch::await_copies();

    Total total = Norm::nothing();
    constexpr u32 kAhead = fit == Fit::aligned ? kDepth : 1;
    sweep<kAhead>(first, step, end, load, [&](u32, Pack x) { total = Norm::add(total, unpack<T>(x)); });
    Norm norm(cluster.reduce(total, [](Total a, Total b) { return Norm::combine(a, b); }), launch);

    struct Operands { Pack x, weight; };
    sweep<kAhead>(
        first, step, end,
        [&](u32 i) { return Operands{load(i), Norm::kWeighted ? weight.load(i) : Pack{}}; },
        [&](u32 i, const Operands& operands) {
          Wide x = unpack<T>(operands.x), w = unpack<T>(operands.weight);
          SW_UNROLL for (u32 k = 0; k < kWidth; ++k) x.at[k] = norm.apply(x.at[k], w.at[k]);
          output.store(i, narrow<T>(x));
        });
  }
}

}  // namespace

// Each has a form for aligned rows, and one for any. Both give the same bits.
SW_KERNEL(softmax_aligned, 1024, RowLaunch, launch) { normalize<Softmax, Fit::aligned>(launch); }
SW_KERNEL(softmax_any, 1024, RowLaunch, launch) { normalize<Softmax, Fit::any>(launch); }
SW_KERNEL(rms_norm_aligned, 1024, RowLaunch, launch) { normalize<RmsNorm, Fit::aligned>(launch); }
SW_KERNEL(rms_norm_any, 1024, RowLaunch, launch) { normalize<RmsNorm, Fit::any>(launch); }
