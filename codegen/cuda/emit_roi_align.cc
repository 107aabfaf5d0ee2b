#include <bit>

#include "codegen/cuda/emit.h"
#include "codegen/cuda/source.h"
#include "ops/roi_align.h"

namespace detfuse {

Decision CheckRoiAlignSize(const Node& anchor) {
  constexpr auto kAtMost = Condition::Relation::kAtMost;
  const Shape& shape = anchor.type.shape;
  Decision decision = Decision::Yes();
  decision.Require({"the number of rows of bins", shape[0] * shape[2], kAtMost, kMaxExtent});
  decision.Require({"the size of a row of bins", shape[1] * shape[3], kAtMost, kMaxExtent});
  return decision;
}

Kernel EmitRoiAlign(const Schedule& schedule) {
  constexpr int64_t kMaxThreads = 256;
  const roi::Settings settings = RoiSettingsOf(*schedule.anchor);
  const int lanes = schedule.load_lanes;
  const Dim& channels = schedule.shape[1];

  KernelSource source(schedule, lanes);
  source.Define("kBinsY", settings.bins_y);
  source.Define("kBinsX", settings.bins_x);
  source.Define("kScaleBits", std::bit_cast<int32_t>(settings.scale));
  source.Define("kRatio", settings.ratio);
  source.Define("kAligned", settings.aligned);
  source.Define("kMode", static_cast<int>(settings.mode));
  source.Define("kLanes", lanes);
  // Four vectors are still whole 32-byte sectors of the map.
  const int patch = schedule.second_axis == schedule.axis ? 0 : 4;
  source.Define("kPatch", patch);
  source.Define("kWholeRuns", channels.IsKnownMultipleOf(lanes));
  source.Line("const auto boxes = ", source.MapOf(schedule.anchor_loads[kRoiBoxes]), ";");
  source.Line("const auto batch = ", source.MapOf(schedule.anchor_loads[kRoiBatch]), ";");
  source.Line("const auto map = ", source.MapOf(schedule.anchor_loads[kRoiMap]), ";");
  const auto as_int = [&](const Dim& extent) { return source.Int(extent); };
  source.Line("const int shape[4] = {", Join(schedule.anchor->data().type.shape, ", ", as_int),
              "};");
  source.Line("u32* invalid_boxes = Global<u32>(", source.Long(Dim::Symbol(symbols::kInvalidBoxes)),
              ");");
  source.Line("FusedRoiAlign<P>(boxes, batch, map, shape, invalid_boxes, epilogue);");

  // As few rounds as the block size allows, and then as few idle threads.
  const Dim vectors = RoundUp(CeilDiv(channels, lanes), std::max(patch, 1));
  const int64_t items = (vectors * settings.bins_x).constant().value_or(kMaxThreads);
  const int64_t rounds = *CeilDiv(items, kMaxThreads).constant();
  return source.Finish("roi_align.cuh", schedule.shape[0] * settings.bins_y,
                       *RoundUp(CeilDiv(items, rounds), 32).constant());
}

}  // namespace detfuse
