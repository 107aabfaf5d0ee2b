// A model's local functions.
#pragma once

#include "base/status.h"
#include "frontend/onnx/proto.h"

namespace detfuse {

/// The version of the default domain, or 0 if they name none. Fails for one that is not read.
StatusOr<int> FindOpset(const std::vector<onnx::OperatorSetIdProto>& imports);

/// Replaces each call by the function's nodes, which are named `call/node`.
Status InlineFunctions(onnx::ModelProto& model);

}  // namespace detfuse
