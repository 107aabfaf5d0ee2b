// The shape check of fusion.
#pragma once

#include "passes/analysis/decision.h"

namespace detfuse {

/// Whether a kernel that visits each element of `kernel` once can compute `node` as it goes.
/// Where a symbol might be 1 and be broadcast, the guard says that it is not.
inline Decision CheckShape(const Shape& kernel, const Node& node) {
  const Shape& shape = node.type.shape;
  const auto grows = [&] {
    return Decision::No(node, " broadcasts ", Bracketed(kernel), " to ", Bracketed(shape));
  };
  if (shape.size() != kernel.size()) return grows();
  Decision decision = Decision::Yes();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if ((kernel[axis].constant() || shape[axis] == 1) && kernel[axis] != shape[axis])
      return grows();
    decision.Require({Cat("axis ", axis, " before ", node, " broadcasts it"), kernel[axis],
                      Condition::Relation::kEquals, shape[axis]});
  }
  return decision;
}

}  // namespace detfuse
