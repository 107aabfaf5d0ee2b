#include "codegen/cpu/indexing.h"
#include "codegen/cpu/section.h"

namespace detfuse::cpu {

void EmitCumSum(Code& code) {
  constexpr int64_t kWidth = 64;
  const Schedule& schedule = code.schedule;
  const Node& cumsum = *schedule.anchor;
  const int64_t axis = cumsum.get(attr::kAxis);
  const Memory x = code.MemoryOf(schedule.map(), schedule.axis),
               result = code.MemoryOf(schedule.body.stores[0], schedule.axis);
  Shape lines = schedule.shape();
  const Value length = code.Size(std::exchange(lines[axis], 1));
  const Region region = TakeRegion(code, lines, schedule.axis, kWidth, schedule.axis, 1);
  const bool vectors = lines[schedule.axis] != 1;
  const auto add_up = [&](const Value& offset, const Value& mask) {
    const Variable sum(code.Typed(0, IsFloat(x.dtype) ? "float" : "i64", vectors ? code.lanes : 0));
    code.For(length, [&](const Value& i) {
      Run run{Moved(region.at, schedule.axis, offset), schedule.axis, mask};
      run.at[axis] = cumsum.get(attr::kReverse) ? length - 1 - i : i;
      const Value before = *sum;
      sum.Set(before + (vectors ? code.Read(x, run) : ReadOne(x, run.at)));
      const Value value = cumsum.get(attr::kExclusive) ? before : *sum;
      vectors ? code.Write(result, run, value) : WriteOne(result, run.at, value);
    });
  };
  vectors ? code.ForEachRun(region.first, add_up) : add_up(0, true);
}

}  // namespace detfuse::cpu
