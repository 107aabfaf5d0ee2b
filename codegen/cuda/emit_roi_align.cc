#include "codegen/cuda/emit.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

// A function that finds a box in its list, and then its map.
void DefineLocate(const Schedule& schedule, const std::vector<RoiLevel>& levels,
                  KernelSource& source) {
  source.Line("const auto locate = [&](int r, Box& box, Level<", schedule.map().view.dtype,
              ">& level) {");
  const std::string box = "(box.numbers, static_cast<roi::Method>(P::kMethod))";
  const std::vector<BoxList> lists = BoxListsOf(*schedule.anchor);
  for (const BoxList& list : lists) {
    const std::string test =
        &list == &lists.back() ? "" : Cat("if (r < ", source.Int(list.first + list.count), ") ");
    const std::string boxes = source.MapOf(schedule.anchor_loads[list.operand]);
    const std::string batch = source.MapOf(schedule.anchor_loads[list.operand + 1]);
    source.Line(&list == &lists[0] ? "  " : "  else ", test, "box = LoadBox<",
                BoxLengthOf(*schedule.anchor), ">(", boxes, ", ", batch, ", r - ",
                source.Int(list.first), ");");
  }
  for (const RoiLevel& level : levels) {
    const Access& map = schedule.anchor_loads[level.operand];
    std::string fields = source.MapOf(map);
    for (const int axis : {2, 3}) fields += Cat(", ", source.Int(map.view.shape[axis]));
    source.Line(&level == &levels[0]
                    ? "  "
                    : Cat("  if (roi::Area", box, " >= ", source.Float(level.least_area), ") "),
                "level = {", fields, ", ", source.Float(level.settings.scale), ", ",
                source.Float(level.settings.angle_scale), "};");
  }
  if (DropsNegativeAreas(*schedule.anchor))  // Every sample is then off the map.
    source.Line("  if (roi::HasNegativeArea", box, ") level.height = 0;");
  source.Line("};");
}

// How the rows of bins of each box are shared among blocks.
struct Division {
  int most_rows;
  Dim rows, parts, blocks;
};

// A box has one block, which lists its taps once, unless that leaves too few blocks to keep a large
// GPU evenly busy.
Division Divide(const Dim& boxes, int bins) {
  constexpr int kEnoughBlocks = 2048;  // About three for each that an H100 holds at once.
  constexpr int kMaxRows = 16;         // Their taps are in shared memory.
  const auto cover = [&](const Dim& size) { return Quotient(size + (bins - 1), size); };
  const int64_t fewest = CountTiles(bins, kMaxRows);
  const Dim rows = cover(Max(Quotient(kEnoughBlocks, Max(boxes, 1)), fewest));
  const Dim parts = cover(rows);
  // The limit never applies, but it keeps the grid small where only a bound on the boxes is known.
  return {static_cast<int>(CountTiles(bins, fewest)), rows, parts,
          Min(boxes * parts, Max(boxes * fewest, kEnoughBlocks))};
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
  source.Define("kMethod", static_cast<int>(settings.method));
  const bool upright = settings.method == roi::Method::kUpright;
  const bool rotated = settings.method == roi::Method::kRotated;
  source.Declare(Cat("  using Region = roi::",
                     upright   ? "Upright"
                     : rotated ? "Rotated"
                               : "Pixel",
                     "Region;\n"));
  source.Define("kPositionSensitive", schedule.anchor->get(attr::kPositionSensitive));
  source.Define("kLanes", lanes);
  // Four vectors are still whole 32-byte sectors of the map. A warp is quicker with one bin,
  // though.
  const bool planar = schedule.second_axis != schedule.axis;
  const bool whole_warps = channels.IsKnownMultipleOf(int64_t{32} * lanes);
  const bool exchange = planar && whole_warps && lanes >= 4 && settings.bins_x <= kMaxThreads / 32;
  const int patch = exchange ? 32 : planar ? 4 : 0;
  source.Define("kPatch", patch);
  source.Define("kExchange", exchange);
  source.Define("kWarpHasOneBin", whole_warps && patch != 4);
  source.Define("kWholeRuns", channels.IsKnownMultipleOf(lanes));

  // As few rounds as the block size allows, and then as few idle threads.
  const Dim vectors = RoundUp(CeilDiv(channels, lanes), std::max(patch, 1));
  const int64_t items = (vectors * settings.bins_x).constant().value_or(kMaxThreads);
  const int threads = exchange ? 32 * settings.bins_x : EvenTile(items, kMaxThreads, 32);
  source.Define("kThreads", threads);
  const Division division = Divide(schedule.shape()[0], settings.bins_y);
  source.Define("kMostRows", division.most_rows);

  DefineLocate(schedule, levels, source);
  source.Line("const int images = ", source.Int(schedule.map().view.shape[0]), ";");
  source.Line("const int channels = ", source.Int(channels), ";");
  source.Line("const int parts = ", source.Int(division.parts), ";");
  source.Line("const int rows = ", source.Int(division.rows), ";");
  source.Line("u32* invalid_boxes = Global<u32>(", source.Long(Dim::Symbol(symbols::kInvalidBoxes)),
              ");");
  source.Line("FusedRoiAlign<P, ", schedule.map().view.dtype,
              ">(locate, images, channels, parts, rows, invalid_boxes, epilogue);");
  // The common pooler fits in 56 registers and other plain averages in 72, if they are told to.
  int resident = kMaxThreads;  // In threads.
  if (upright && settings.mode == roi::Mode::kAverage && schedule.body.nodes.size() == 1 &&
      channels.IsKnownMultipleOf(lanes) && threads >= 128) {
    resident = settings.ratio == 0 || settings.ratio > 2 ? 896 : arch == 75 ? 1024 : 1120;
  }
  source.ExpectResident(resident / threads);
  return source.Finish("roi_align.cuh", division.blocks, threads);
}

}  // namespace detfuse
