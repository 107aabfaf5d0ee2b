#include "codegen/cpu/indexing.h"

namespace detfuse::cpu {

Value Wrap(Value& index, const Value& extent) {
  index = Select(index < 0, index + extent, index);
  return (index >= 0) & (index < extent);
}

void CheckIndices(Code& code, const Value& inside, const Value& wanted) {
  const Value bad = Select(inside, false, wanted);
  code.If(bad.lanes == 0 ? bad : Reduce("or", bad), [&] {
    const Value counter = code.Pointer(code.Size(Dim::Symbol(symbols::kBadIndices)), "i32");
    code.Define("i32", 0, Cat("atomicrmw add ptr ", counter.name, ", i32 1 monotonic"));
  });
}

Value Gather(Code& code, const Section& section, const Access& load, const Run& run) {
  const Node& gather = *load.sampler;
  const bool whole = GathersRuns(section, gather, run.axis);
  Run source = run;
  if (!whole) source.at[run.axis] = run.at[run.axis] + code.Iota("i64", code.lanes) * run.step;
  Value inside = true;
  for (int k = 0; k < CountIndexed(gather); ++k) {
    const int64_t axis = gather.get(attr::kAxis) + k;
    const Memory indices = code.MemoryOf(*section.LoadOf(gather, k + 1), run.axis);
    source.at[axis] =
        whole ? ReadOne(indices, run.at) : code.Typed(code.Read(indices, run), "i64", code.lanes);
    inside = inside & Wrap(source.at[axis], code.Size(load.view.shape[axis]));
  }
  CheckIndices(code, inside, whole ? true : run.mask);
  const Memory x = code.MemoryOf(load, run.axis);
  if (whole) return code.Read(x, source, inside);
  Value offset = 0;
  for (size_t axis = 0; axis < x.strides.size(); ++axis)
    offset = offset + source.at[axis] * x.strides[axis];
  return Widen(Load(x.base + code.Typed(offset, "i64", code.lanes), code.lanes, run.mask & inside),
               x.dtype);
}

}  // namespace detfuse::cpu
