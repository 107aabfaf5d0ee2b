#include "codegen/cuda/emit.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

constexpr int kThreads = 256;

// How the operand divides into rows and the runs of a row, and those among threads.
struct RowSplit {
  std::vector<IndexComponent> row_components, run_components;
  Dim rows, runs, slices = 1;
  int statistics;  // For each thread.
  bool rows_fastest;
  int team;

  explicit RowSplit(const Schedule& schedule) {
    const Shape &shape = schedule.map().view.shape, extents = RowExtents(*schedule.anchor);
    const int axis = schedule.axis, lanes = schedule.load_lanes;
    statistics = extents[axis] == 1 ? lanes : 1;
    rows_fastest = extents[axis] != shape[axis];
    const auto add = [&](int i) {
      const int run = i == axis ? lanes : 1;
      if (extents[i] == 1) return row_components.push_back({i, CeilDiv(shape[i], run), run});
      run_components.push_back({i, CeilDiv(extents[i], run), run});
      if (extents[i] != shape[i])
        row_components.push_back({i, schedule.anchor->get(attr::kGroups), extents[i]});
    };
    add(axis);
    for (int i = shape.size() - 1; i >= 0; --i) {
      if (i != axis) add(i);
    }
    rows = CountIndices(row_components);
    runs = CountIndices(run_components);
    ShareOut(schedule.anchor->is(op::kGroupNorm));
  }

  // A row of unknown length is taken to be long. Only a norm's is long enough for two launches.
  void ShareOut(bool is_norm) {
    constexpr int64_t kRunsForThread = 4, kRunsInSlice = 16, kFewestSlices = 8, kMostSlices = 64;
    const uint64_t wanted = CeilDiv(runs, kRunsForThread).constant().value_or(kThreads);
    // Eight neighbouring rows still share a cache line.
    team = std::bit_ceil(std::min<uint64_t>(wanted, rows_fastest ? kThreads / 8 : kThreads));
    const Dim cuts = Max(Min(CeilDiv(runs, team * kRunsInSlice), kMostSlices), 1);
    const bool few_blocks = Blocks().constant().value_or(0) < kThreads;
    if (few_blocks && (cuts.constant() ? *cuts.constant() >= kFewestSlices : is_norm))
      slices = cuts;
  }

  Dim Blocks() const { return CeilDiv(rows, kThreads / team); }
};

struct Statistic {
  std::string type;  // In rows.cuh.
  int floats;
};

Statistic StatisticOf(const Node& anchor) {
  if (anchor.is(op::kSoftmax)) return {"Exponentials", 2};
  if (anchor.is(op::kGroupNorm)) return {"Moments", 3};
  const ReduceMode mode = anchor.get(attr::kReduceMode);
  return {mode == ReduceMode::kMax   ? "Extreme<1>"
          : mode == ReduceMode::kMin ? "Extreme<-1>"
                                     : "Sum",
          1};
}

Kernel EmitLaunch(const Schedule& schedule, const RowSplit& split, const Dim& partials,
                  bool gathers, bool finishes) {
  const Node& anchor = *schedule.anchor;
  const bool spreads = !anchor.is(op::kReduce);
  KernelSource source(schedule, spreads ? schedule.load_lanes : split.statistics);
  source.Define("kRank", schedule.shape().size());
  source.Define("kAxis", schedule.axis);
  source.Define("kLanes", schedule.load_lanes);
  source.Define("kStatistics", split.statistics);
  source.Define("kRows", kThreads / split.team);
  source.Define("kTeam", split.team);
  source.Define("kRowsFastest", split.rows_fastest);
  source.Define("kGathers", gathers);
  source.Define("kFinishes", finishes);

  const Dim& extent = schedule.map().view.shape[schedule.axis];
  source.Line("RowSizes sizes;");
  source.Line("sizes.rows = ", source.Long(split.rows), ";");
  source.Line("sizes.runs = ", source.Long(split.runs), ";");
  source.Line("sizes.slices = ", source.Long(split.slices), ";");
  source.Line("sizes.extent = ",
              source.Int(extent.IsKnownMultipleOf(schedule.load_lanes) ? 0 : extent), ";");
  const bool mean = !spreads && anchor.get(attr::kReduceMode) == ReduceMode::kMean;
  source.Line("const f32 setting = ",
              anchor.is(op::kGroupNorm) ? source.Float(anchor.get(attr::kEpsilon))
                                        : source.Long(mean ? Product(RowExtents(anchor)) : 1),
              ";");
  source.Line("const auto find_row = [&](u64 index, int* i) { ",
              source.TakeComponents(split.row_components), "};");
  source.Line("const auto find_run = [&](u64 index, int* i) { ",
              source.TakeComponents(split.run_components), "};");
  source.Line("const auto read = ", source.ReadMap(), ";");
  source.Line("ReduceRows<P>(sizes, setting, Global<", StatisticOf(anchor).type, ">(",
              source.Long(partials), "), find_row, find_run, read, epilogue);");
  return source.Finish("rows.cuh", split.Blocks() * (gathers || spreads ? split.slices : 1),
                       kThreads);
}

}  // namespace

std::vector<Kernel> EmitReduction(const Schedule& schedule, const Allocator& allocator) {
  const RowSplit split(schedule);
  if (split.slices == 1) return {EmitLaunch(schedule, split, 0, true, true)};
  const Dim partials = allocator.scratch(split.rows * split.slices * split.statistics *
                                         StatisticOf(*schedule.anchor).floats);
  return {EmitLaunch(schedule, split, partials, true, false),
          EmitLaunch(schedule, split, partials, false, true)};
}

}  // namespace detfuse
