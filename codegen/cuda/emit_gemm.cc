#include "codegen/cuda/emit.h"
#include "codegen/cuda/source.h"

namespace detfuse {
namespace {

constexpr int kThreads = 128, kRowBytes = 64;  // As in the device headers.

// Pixels and filters of a block, and of each of its four warps.
struct Tile {
  int m, n, warp_m, warp_n;
};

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
  const Tile large{128, 128, 64, 64}, medium{128, 64, 64, 32};
  if (schedule.family == Family::kConvMma && copy_bytes == 16 && !wastes_half && fills_gpu(large)) {
    return large;
  }
  return copy_bytes >= 8 && fills_gpu(medium) ? medium : Tile{64, 64, 32, 32};
}

}  // namespace

Kernel EmitGemm(const Schedule& schedule, int arch) {
  const Access &map = schedule.anchor_loads[0], &filter = schedule.anchor_loads[1];
  const Ints extents = Evaluate(filter.view.shape, {});
  const int64_t groups = schedule.anchor->get<int64_t>("groups"), filters = extents[0] / groups;
  const Dim pixels = schedule.shape[0] * schedule.shape[2] * schedule.shape[3];
  const Tile tile = ChooseTile(schedule, pixels, filters, groups);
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
  source.Define("kTapsY", extents[2]);
  source.Define("kTapsX", extents[3]);
  source.Line("const auto map = ", source.MapOf(map), ";");
  source.Line("const auto filter = ", source.MapOf(filter), ";");
  source.Line("const auto window = ", source.WindowOfAnchor(), ";");
  source.Line("ImplicitGemm<P>(map, filter, window, ", source.Int(schedule.shape[0]),
              ", epilogue);");
  return source.Finish("implicit_gemm.cuh",
                       CeilDiv(pixels, tile.m) * CeilDiv(filters, tile.n) * groups, kThreads,
                       stages * (tile.m + tile.n) * kRowBytes);
}

}  // namespace detfuse
