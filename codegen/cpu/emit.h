// One emitter for each way of dividing a kernel into work items.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

/// A work item for each rectangle: pointwise and layout kernels, pooling and general conv.
void EmitElementwise(Code& code);
/// Whether that is faster with one lane, because its vectors would be short and gathered.
bool PrefersScalars(const Schedule& schedule);

/// A work item for each few rows of a strip of a conv, or of the last of a chain of them.
void EmitStrips(Code& code, std::span<const Schedule> chained);

/// A work item for each block of pixels and panel of filters. A filter that is not a constant is
/// first packed by a kernel of its own.
void EmitPacked(Code& code);

/// A work item for each block of tiles and panel of filters.
void EmitWinograd(Code& code);

/// A work item for a few boxes and channels, after the kernels that weigh and order the boxes.
void EmitRoiAlign(Code& code);

}  // namespace detfuse::cpu
