// One emitter for each way of dividing a kernel into work items.
#pragma once

#include "codegen/cpu/cpu.h"
#include "codegen/families.h"

namespace detfuse::cpu {

/// A work item for each rectangle: pointwise and layout kernels, pooling and general conv.
Kernel EmitElementwise(const Schedule& schedule, const Cpu& cpu);

/// A work item for each row of a reduction, or each vector of rows.
Kernel EmitReduction(const Schedule& schedule, const Cpu& cpu);

/// A work item for each stretch of a row of the result.
Kernel EmitDepthwise(const Schedule& schedule, const Cpu& cpu);

/// A work item for each block of pixels and panel of filters. A filter that is not a constant is
/// first packed by a kernel of its own.
std::vector<Kernel> EmitPacked(const Schedule& schedule, const Cpu& cpu,
                               const Allocator& allocator);

/// A work item for each block of tiles and panel of filters.
Kernel EmitWinograd(const Schedule& schedule, const Cpu& cpu, const Allocator& allocator);

/// A work item for a few boxes and channels, after the kernels that weigh and order the boxes.
std::vector<Kernel> EmitRoiAlign(const Schedule& schedule, const Cpu& cpu,
                                 const Allocator& allocator);

}  // namespace detfuse::cpu
