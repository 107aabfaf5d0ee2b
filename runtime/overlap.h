// Tensors that share memory. Two overlap if an element of one shares a byte with an element of the
// other, so views that only interleave do not. Strides so tangled that a few milliseconds cannot
// tell count as overlapping.
#pragma once

#include "runtime/plan.h"

namespace detfuse {

/// Refuses an output that overlaps another, or one of `inputs`, which may be left empty. Reads no
/// element. The call has passed `Bind`.
Status CheckApart(const Plan& plan, const std::vector<Tensor>& inputs,
                  const std::vector<Tensor>& outputs);

/// The inputs that an output overlaps.
std::vector<size_t> OverlappedInputs(const std::vector<Tensor>& inputs,
                                     const std::vector<Tensor>& outputs);

}  // namespace detfuse
