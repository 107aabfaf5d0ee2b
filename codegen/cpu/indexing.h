// The CPU's kernels for computed indices and running sums.
#pragma once

#include "codegen/cpu/code.h"
#include "codegen/cpu/math.h"
#include "codegen/indexing_families.h"

namespace detfuse::cpu {

/// Counts `index` from the end if it is negative, and returns whether it is then within `extent`.
Value Wrap(Value& index, const Value& extent);
/// Fails the run if any lane of `wanted` is not `inside`.
void CheckIndices(Code& code, const Value& inside, const Value& wanted = true);

/// A run of a gather, whose `x` is this load of the section.
Value Gather(Code& code, const Section& section, const Access& load, const Run& run);

/// A work item for each slab of the result that no index leads out of.
void EmitScatter(Code& code);

/// A work item for each line, or for a few vectors of lines.
void EmitCumSum(Code& code);

/// A work item for a few dozen points and a stretch of channels.
void EmitGridSample(Code& code);

/// One element.
inline Value ReadOne(const Memory& memory, const Values& at) {
  return Widen(Load(AddressOf(memory, at)), memory.dtype);
}
inline void WriteOne(const Memory& memory, const Values& at, const Value& wide) {
  Store(AddressOf(memory, at), Narrow(wide, memory.dtype));
}

}  // namespace detfuse::cpu
