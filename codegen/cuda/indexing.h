// CUDA's kernels for computed indices and running sums.
#pragma once

#include "codegen/cuda/source.h"
#include "codegen/indexing_families.h"

namespace detfuse {

/// Lists the updates of each place, and then has a thread for each run of the result.
std::vector<Kernel> EmitScatter(const Schedule& schedule, const Allocator& allocator);

/// A thread or a block for each line.
Kernel EmitCumSum(const Schedule& schedule);

/// A thread for each run of channels.
Kernel EmitGridSample(const Schedule& schedule);

/// The components of an index of the runs of `shape`, which lie along `axis`. That comes first.
inline std::vector<IndexComponent> RunsOf(const Shape& shape, int axis, int run = 1) {
  std::vector<IndexComponent> components = {{axis, CeilDiv(shape[axis], run), run}};
  for (int i = shape.size() - 1; i >= 0; --i) {
    if (i != axis) components.push_back({i, shape[i], 1});
  }
  return components;
}

/// Gives each of `count` threads or blocks the coordinate `i` of its `number`, and ends the others.
/// What the components leave of that number stays in `index`.
inline void FindCoordinate(KernelSource& source, std::string_view number, const Dim& count,
                           const std::vector<IndexComponent>& components) {
  source.Line("u64 index = ", number, ";");
  source.Line("if (index >= ", source.Long(count), ") return;");
  source.Line("int i[", components.size(), "] = {};");
  source.Line(source.TakeComponents(components));
}

/// Gives a thread one run of the result: its `i` and its `count`. Returns the number of threads.
inline Dim FindRunOfResult(KernelSource& source, const Schedule& schedule, int run) {
  const std::vector<IndexComponent> runs = RunsOf(schedule.shape(), schedule.axis, run);
  const Dim& extent = schedule.shape()[schedule.axis];
  FindCoordinate(source, "ThreadIndex()", CountIndices(runs), runs);
  source.Line("const int count = ",
              extent.IsKnownMultipleOf(run)
                  ? Cat(run)
                  : Cat("min(", source.Int(extent), " - i[", schedule.axis, "], ", run, ")"),
              ";");
  return CountIndices(runs);
}

}  // namespace detfuse
