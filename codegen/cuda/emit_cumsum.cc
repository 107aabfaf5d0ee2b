#include <bit>

#include "codegen/cuda/indexing.h"

namespace detfuse {
namespace {

constexpr int kThreads = 256;

// A thread takes a line by itself if that is short, or if it has many neighbours to read with.
int ChooseTeam(const Schedule& schedule, const Dim& length, const Dim& lines) {
  constexpr int64_t kShort = 16, kManyLines = 128, kWarp = 32, kLargest = 512;
  const int64_t known = length.constant().value_or(kThreads);
  const bool across = schedule.anchor->get(attr::kAxis) != schedule.axis;
  if (known <= kShort || (across && lines.constant().value_or(kManyLines) >= kManyLines)) return 1;
  return std::bit_ceil<uint64_t>(std::clamp(known, kWarp, kLargest));
}

}  // namespace

Kernel EmitCumSum(const Schedule& schedule) {
  const Node& cumsum = *schedule.anchor;
  const int64_t axis = cumsum.get(attr::kAxis);
  Shape shape = schedule.shape();
  const Dim length = std::exchange(shape[axis], 1), lines = Product(shape);
  const int team = ChooseTeam(schedule, length, lines);
  KernelSource source(schedule, 1);
  FindCoordinate(source, team == 1 ? "ThreadIndex()" : "blockIdx.x", lines,
                 RunsOf(shape, schedule.axis));
  source.Line("using Wide = ", IsFloat(cumsum.type.dtype) ? "f32" : "i64", ";");
  source.Line("const int count = 1;");
  source.Line("const i64 length = ", source.Long(length), ";");
  const std::string find =
      Cat("  i[", axis, "] = ", cumsum.get(attr::kReverse) ? "length - 1 - k" : "k", ";");
  source.Line("const auto read = [&](i64 k) {");
  source.Line("  Wide run[1] = {};");
  if (cumsum.get(attr::kExclusive)) source.Line("  if (--k < 0) return run[0];");
  source.Line(find);
  source.Line("  ", source.Transfer(schedule.map(), axis, 1, false, "run"), ";");
  source.Line("  return run[0];");
  source.Line("};");
  source.Line("const auto write = [&](i64 k, Wide sum) {");
  source.Line("  const Wide run[1] = {sum};");
  source.Line(find);
  source.Line("  ", source.Transfer(schedule.body.stores[0], axis, 1, true, "run"), ";");
  source.Line("};");
  source.Line("RunningSums<", team, ", Wide>(length, read, write);");
  return team == 1 ? source.Finish("cumsum.cuh", CeilDiv(lines, kThreads), kThreads)
                   : source.Finish("cumsum.cuh", lines, team);
}

}  // namespace detfuse
