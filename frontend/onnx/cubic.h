// A cubic `Resize`, with which transformers fit their position embeddings to an image.
#pragma once

#include "frontend/onnx/node.h"

namespace detfuse {

/// Along each axis in turn, as a weighted sum of four gathers. `attributes` are those of a `resize`
/// but for its mode, and `a` is the operator's `cubic_coeff_a`.
StatusOr<Node*> ResizeCubic(const Import& node, const Attributes& attributes, float a);

}  // namespace detfuse
