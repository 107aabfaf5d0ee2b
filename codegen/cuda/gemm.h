// A conv as a matrix product, and the ways in which kernels divide one.
#pragma once

#include <numeric>

#include "codegen/families.h"
#include "ops/window.h"

namespace detfuse {

inline constexpr std::string_view kConvMma = "conv_mma";

/// Hopper's conv loads filters in sets of this many.
inline constexpr int kFiltersInSet = 8;

/// A transposed conv is a plain one for each phase of its strides, with fewer pixels and taps.
/// A batched conv is one for each row.
struct Gemm {
  /// What tiles are chosen for, where only a call can tell the filters or the depth.
  static constexpr int64_t kAssumedExtent = 512;

  explicit Gemm(const Schedule& schedule)
      : pixels(schedule.shape()[0]),
        groups(schedule.anchor->get(attr::kGroups)),
        element_bytes(SizeOf(schedule.anchor->data().type.dtype)),
        transposed(schedule.anchor->is(op::kConvTranspose)),
        batched(schedule.anchor->is(op::kBatchedConv)),
        copies_pixels(schedule.prologue.nodes.empty() && !schedule.anchor->is(op::kDeformConv)) {
    const Shape& filter = schedule.anchor_loads[1].view.shape;
    exact_filters = filter[0] / groups;
    exact_depth = filter[1];
    filters = exact_filters.constant().value_or(kAssumedExtent);
    depth = exact_depth.constant().value_or(kAssumedExtent);
    const Window window = WindowOf(*schedule.anchor);
    for (const WindowAxis& axis : window) {
      const int64_t step = transposed ? axis.stride : 1;
      pixels = pixels * CeilDiv(axis.out, step);
      phases *= step;
      (&axis == &window[0] ? taps_y : taps_x) =
          CountTiles(axis.taps.Evaluate({}), step / std::gcd(step, axis.dilation));
    }
    if (!batched) return;
    pixels = window[1].out;
    matrices = schedule.shape()[0] * window[0].out;
  }

  int64_t taps() const { return taps_y * taps_x; }

  Dim pixels;  // In one phase, or one matrix.
  Dim matrices = 1;
  int64_t phases = 1, groups, filters, depth;  // The last two are a group's.
  Dim exact_filters, exact_depth;
  int64_t taps_y, taps_x;
  int element_bytes;
  bool transposed, batched;
  bool copies_pixels;  // Or else computes them.
};

/// The second of two convs in one kernel, if there is one.
inline const Schedule* ChainedOf(const Problem& problem) {
  return problem.chained.empty() ? nullptr : &problem.chained[0];
}

/// Whether an operand of an epilogue is a map, and not a bias.
inline bool VariesByPixel(const Access& access) {
  const Shape& strides = access.view.defaults.strides;
  return strides[0] != 0 || strides[2] != 0 || strides[3] != 0;
}

/// For `implicit_gemm.cuh`: the pixels and filters of a block, and of each of its four warps.
struct WarpTiling {
  static constexpr int kThreads = 128, kRowBytes = 64;

  int64_t Steps(const Gemm& gemm, int lanes) const {
    return CountTiles(gemm.taps() * CountTiles(gemm.depth, lanes) * lanes * gemm.element_bytes,
                      int64_t{kRowBytes} * splits);
  }
  Dim Blocks(const Gemm& gemm) const {
    return CeilDiv(gemm.pixels, m) * CeilDiv(gemm.exact_filters, n) * gemm.matrices * gemm.groups *
           gemm.phases * splits;
  }
  /// The blocks that a multiprocessor has registers for.
  int Resident(const Gemm& gemm, int lanes) const {
    return m * n < 128 * 128 && gemm.copies_pixels && lanes * gemm.element_bytes == 16 ? 3 : 2;
  }
  int shared_bytes() const { return ring_size * (m + n) * kRowBytes; }

  int m, n, warp_m, warp_n;
  int ring_size = 4, splits = 1;
};

/// For `wgmma_conv.cuh`: the pixels and filters of each of two warpgroups.
struct WarpgroupTiling {
  static constexpr int kThreads = 384, kSharedBytes = 227 << 10, kBarrierBytes = 256;

  int m() const { return take_turns ? group_m : 2 * group_m; }
  int row_channels() const { return row_bytes / 2; }
  int64_t Steps(const Gemm& gemm) const {
    return gemm.taps() * CountTiles(gemm.depth, row_channels()) / splits;
  }
  Dim Tiles(const Gemm& gemm) const {
    return CeilDiv(gemm.pixels, m()) * CountTiles(gemm.filters, n) * gemm.phases * splits;
  }
  int slot_bytes() const { return (m() + n) * row_bytes; }
  /// The whole filter of the chained conv stays in shared memory.
  int64_t ChainBytes(const Gemm& chained) const {
    return CountTiles(chained.filters, chain_n) * chain_n *
           CountTiles(chained.depth, row_channels()) * row_bytes;
  }

  int group_m, n;
  bool take_turns;  // At tiles of their own. Otherwise they share one, and so its filters.
  int row_bytes = 128, ring_size = 0, splits = 1;
  int chain_n = 0;  // The filters of a chained conv that are multiplied at once.
};

}  // namespace detfuse
