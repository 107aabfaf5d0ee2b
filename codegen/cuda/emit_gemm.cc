#include <numeric>

#include "codegen/cuda/emit.h"
#include "codegen/cuda/source.h"
#include "ops/window.h"

namespace detfuse {
namespace {

constexpr int kThreads = 128, kRowBytes = 64;  // As in the device headers.

// Pixels and filters of a block, and of each of its four warps.
struct Tile {
  int m, n, warp_m, warp_n;
};

bool CopiesPixels(const Schedule& schedule) {
  return schedule.prologue.nodes.empty() && !schedule.anchor->is("deform_conv");
}

Tile ChooseTile(const Schedule& schedule, const Dim& pixels, int64_t filters, int64_t groups) {
  constexpr int kFewBlocks = 100;  // About as many as a large GPU has multiprocessors.
  if (filters <= 16) return {128, 16, 32, 16};
  if (filters <= 32) return {128, 32, 32, 32};
  const auto fills_gpu = [&](const Tile& tile) {
    const Dim blocks = CeilDiv(pixels, tile.m) * CeilDiv(filters, tile.n) * groups;
    return blocks.constant().value_or(kFewBlocks) >= kFewBlocks;
  };
  // Narrow copies need registers for more rows, which leaves fewer for sums.
  const int copy_bytes = schedule.load_lanes * SizeOf(schedule.anchor->data().type.dtype);
  const bool wastes_half = filters < 256 && (filters - 1) % 128 < 64;
  const Tile large{128, 128, 64, 64}, medium{128, 64, 64, 32}, wide{64, 128, 32, 64},
      small{64, 64, 32, 32};
  // Pixels that are computed are computed again for each tile of filters.
  if (!CopiesPixels(schedule))
    return copy_bytes == 16 && !wastes_half && fills_gpu(wide) ? wide : small;
  if (schedule.family == Family::kConvMma && copy_bytes == 16 && !wastes_half && fills_gpu(large)) {
    return large;
  }
  return copy_bytes >= 8 && fills_gpu(medium) ? medium : small;
}

}  // namespace

Kernel EmitGemm(const Schedule& schedule, int arch) {
  const Access& filter = schedule.anchor_loads[1];
  const Ints extents = Evaluate(filter.view.shape, {});
  const int64_t groups = schedule.anchor->get<int64_t>("groups"), filters = extents[0] / groups;
  // A transposed conv is a plain one for each phase of its strides, with fewer pixels and taps.
  const bool transposed = schedule.anchor->is("conv_transpose");
  Dim pixels = schedule.shape()[0];
  int64_t phases = 1;
  Ints taps;
  for (const WindowAxis& axis : WindowOf(*schedule.anchor)) {
    const int64_t step = transposed ? axis.stride : 1;
    pixels = pixels * CeilDiv(axis.out, step);
    phases *= step;
    taps.push_back(*CeilDiv(axis.taps, step / std::gcd(step, axis.dilation)).constant());
  }
  const Tile tile = ChooseTile(schedule, pixels * phases, filters, groups);
  const int run = std::min(kMaxLanes, tile.warp_n / 4);
  const int stages = arch >= 80 ? 4 : 3;  // Older GPUs have less shared memory and no `cp.async`.

  KernelSource source(schedule, run);
  source.Define("kTensorCores", schedule.family == Family::kConvMma);
  source.Define("kStages", stages);
  source.Define("kTileM", tile.m);
  source.Define("kTileN", tile.n);
  source.Define("kWarpM", tile.warp_m);
  source.Define("kWarpN", tile.warp_n);
  source.Define("kLanes", schedule.load_lanes);
  source.Define("kRun", run);
  source.Define("kGroups", groups);
  source.Define("kDepth", extents[1]);
  source.Define("kFilters", filters);
  source.Define("kTapsY", taps[0]);
  source.Define("kTapsX", taps[1]);
  source.Define("kTransposed", transposed);
  source.Line("const auto map = ",
              CopiesPixels(schedule) ? source.MapOf(schedule.map()) : source.ConvSource(), ";");
  source.Line("const auto filter = ", source.MapOf(filter), ";");
  source.Line("const auto window = ", source.WindowOfAnchor(), ";");
  source.Line("ImplicitGemm<P>(map, filter, window, ", source.Int(schedule.shape()[0]),
              ", epilogue);");
  return source.Finish("implicit_gemm.cuh",
                       CeilDiv(pixels, tile.m) * CeilDiv(filters, tile.n) * groups * phases,
                       kThreads, stages * (tile.m + tile.n) * kRowBytes);
}

}  // namespace detfuse
