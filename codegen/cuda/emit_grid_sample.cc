#include "codegen/cuda/indexing.h"

namespace detfuse {

Kernel EmitGridSample(const Schedule& schedule) {
  constexpr int kThreads = 256;
  const Node& node = *schedule.anchor;
  const int run = schedule.load_lanes, taps = static_cast<int>(node.get(attr::kGridMode));
  KernelSource source(schedule, run);
  const Dim threads = FindRunOfResult(source, schedule, run);
  for (const int axis : {2, 3}) {
    source.Line("const grid::Axis axis", axis, " = {grid::Mode(", taps, "), grid::Padding(",
                static_cast<int>(node.get(attr::kGridPadding)), "), ",
                int{node.get(attr::kAligned)}, ", ", source.Long(schedule.map().view.shape[axis]),
                "};");
  }
  source.Line("const auto map = ", source.MapOf(schedule.map()), ";");
  source.Line("const auto points = ", source.MapOf(schedule.anchor_loads[1]), ";");
  source.Line("f32 run[", run, "] = {};");
  source.Line("SampleGrid<", run, ", ", taps, ">(map, points, axis2, axis3, i, count, run);");
  source.Line("epilogue(i, count, run);");
  return source.Finish("grid_sample.cuh", CeilDiv(threads, kThreads), kThreads);
}

}  // namespace detfuse
