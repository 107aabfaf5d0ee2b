#include "codegen/cuda/emit.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

// Finds the block's box in its list, and then its map.
void ChooseBoxAndLevel(const Schedule& schedule, const std::vector<RoiLevel>& levels,
                       KernelSource& source) {
  source.Line("const int r = blockIdx.x / P::kBinsY;");
  source.Line("Box box;");
  const std::vector<BoxList> lists = BoxListsOf(*schedule.anchor);
  for (const BoxList& list : lists) {
    const std::string test =
        &list == &lists.back() ? "" : Cat("if (r < ", source.Int(list.first + list.count), ") ");
    const std::string boxes = source.MapOf(schedule.anchor_loads[list.operand]);
    const std::string batch = source.MapOf(schedule.anchor_loads[list.operand + 1]);
    source.Line(&list == &lists[0] ? "" : "else ", test, "box = LoadBox(", boxes, ", ", batch,
                ", r - ", source.Int(list.first), ");");
  }
  source.Line("Level<", schedule.map().view.dtype, "> level;");
  for (const RoiLevel& level : levels) {
    const Access& map = schedule.anchor_loads[level.operand];
    std::string fields = source.MapOf(map);
    for (const int axis : {2, 3}) fields += Cat(", ", source.Int(map.view.shape[axis]));
    source.Line(&level == &levels[0]
                    ? ""
                    : Cat("if (roi::Area(box.corners) >= ", source.Float(level.least_area), ") "),
                "level = {", fields, ", ", source.Float(level.settings.scale), "};");
  }
  if (DropsNegativeAreas(*schedule.anchor))  // Every sample is then off the map.
    source.Line("if (roi::HasNegativeArea(box.corners)) level.height = 0;");
}

}  // namespace

Kernel EmitRoiAlign(const Schedule& schedule, int arch) {
  constexpr int64_t kMaxThreads = 256;
  const std::vector<RoiLevel> levels = LevelsOf(*schedule.anchor);
  const roi::Settings& settings = levels[0].settings;
  const int lanes = schedule.load_lanes;
  const Dim& channels = schedule.shape()[1];

  KernelSource source(schedule, lanes);
  source.Define("kBinsY", settings.bins_y);
  source.Define("kBinsX", settings.bins_x);
  source.Define("kRatio", settings.ratio);
  source.Define("kAligned", settings.aligned);
  source.Define("kMode", static_cast<int>(settings.mode));
  source.Define("kPositionSensitive", schedule.anchor->get(attr::kPositionSensitive));
  source.Define("kLanes", lanes);
  // Four vectors are still whole 32-byte sectors of the map.
  const int patch = schedule.second_axis == schedule.axis ? 0 : 4;
  source.Define("kPatch", patch);
  source.Define("kWholeRuns", channels.IsKnownMultipleOf(lanes));
  ChooseBoxAndLevel(schedule, levels, source);
  source.Line("const int images = ", source.Int(schedule.map().view.shape[0]), ";");
  source.Line("const int channels = ", source.Int(channels), ";");
  source.Line("u32* invalid_boxes = Global<u32>(", source.Long(Dim::Symbol(symbols::kInvalidBoxes)),
              ");");
  source.Line("FusedRoiAlign<P>(r, box, level, images, channels, invalid_boxes, epilogue);");

  // As few rounds as the block size allows, and then as few idle threads.
  const Dim vectors = RoundUp(CeilDiv(channels, lanes), std::max(patch, 1));
  const int64_t items = (vectors * settings.bins_x).constant().value_or(kMaxThreads);
  const int threads = EvenTile(items, kMaxThreads, 32);
  // The common pooler fits in 56 registers, if it is told to. With fewer it spills.
  if (settings.mode == roi::Mode::kAverage && settings.ratio > 0 && settings.ratio <= 2 &&
      schedule.body.nodes.size() == 1 && channels.IsKnownMultipleOf(lanes) && threads >= 128) {
    source.ExpectResident((arch == 75 ? 1024 : 1120) / threads);
  }
  Kernel kernel = source.Finish("roi_align.cuh", schedule.shape()[0] * settings.bins_y, threads);
  for (const RoiLevel& level : levels) {
    const View& map = schedule.anchor_loads[level.operand].view;
    const Condition near{Cat("the size of stride 3 of ", map.label),
                         Max(map.strides[3], map.strides[3] * -1), Condition::Relation::kAtMost,
                         kMaxExtent / SizeOf(map.dtype)};
    if (near.Decide() != true) kernel.guard.push_back(near);
  }
  return kernel;
}

}  // namespace detfuse
