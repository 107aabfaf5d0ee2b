// The one `Loop` that a plan can do without: that which pastes each mask into an image of zeros.
#pragma once

#include "frontend/onnx/node.h"

namespace detfuse {

/// Makes the loop a `paste_masks`, if that is what its body computes. `outer` finds the tensors
/// that the body reads from the graph around it.
StatusOr<Node*> ImportPasting(const Import& loop,
                              const std::function<StatusOr<Node*>(const std::string&)>& outer);

}  // namespace detfuse
