// Where ONNX Runtime computes an operator in a way of its own, which its provider must not change.
#pragma once

#include "frontend/onnx/importer.h"

namespace detfuse {

/// Adds what a call must meet for ONNX Runtime to agree with `made`, the nodes that `importer` has
/// just made of `proto`. Fails if ordinary calls may not.
Status AddOnnxRuntimeGuards(const onnx::NodeProto& proto, const Nodes& made, Importer& importer,
                            Requirements& guards);

}  // namespace detfuse
