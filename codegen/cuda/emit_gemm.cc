#include "codegen/cuda/emit.h"

namespace detfuse {

Kernel EmitGemm(const Schedule& schedule, const WarpTiling& tiling, const Splits& splits) {
  constexpr int kGivenAtRunTime = -1;
  const Gemm gemm(schedule);
  const int run = std::min(kMaxLanes, tiling.warp_n / 4);
  KernelSource source(schedule, run);
  source.ExpectResident(tiling.Resident(gemm, schedule.load_lanes));
  source.Define("kTensorCores", schedule.family->name == kConvMma);
  source.Define("kRingSize", tiling.ring_size);
  source.Define("kTileM", tiling.m);
  source.Define("kTileN", tiling.n);
  source.Define("kWarpM", tiling.warp_m);
  source.Define("kWarpN", tiling.warp_n);
  source.Define("kLanes", schedule.load_lanes);
  source.Define("kRun", run);
  source.Define("kGroups", gemm.groups);
  source.Define("kDepth", gemm.exact_depth.constant().value_or(kGivenAtRunTime));
  source.Define("kFilters", gemm.exact_filters.constant().value_or(kGivenAtRunTime));
  source.Define("kTapsY", gemm.taps_y);
  source.Define("kTapsX", gemm.taps_x);
  source.Define("kTransposed", gemm.transposed);
  source.Define("kBatched", gemm.batched);
  source.LeaveSumsIn(splits);
  source.Line("const auto map = ",
              gemm.copies_pixels ? source.MapOf(schedule.map()) : source.ConvSource(), ";");
  source.Line("const auto filter = ", source.MapOf(schedule.anchor_loads[1]), ";");
  source.Line("const auto window = ", source.Print(WindowOf(*schedule.anchor)), ";");
  const std::string depth = source.Int(gemm.exact_depth), filters = source.Int(gemm.exact_filters);
  source.Line("ImplicitGemm<P>(map, filter, window, ", source.Int(schedule.shape()[0]), ", {",
              depth, ", ", filters, "}, epilogue);");
  return source.Finish("implicit_gemm.cuh", tiling.Blocks(gemm), WarpTiling::kThreads,
                       tiling.shared_bytes());
}

}  // namespace detfuse
