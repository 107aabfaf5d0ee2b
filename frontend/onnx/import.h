// ONNX to IR.
#pragma once

#include "base/file.h"
#include "frontend/options.h"
#include "passes/analysis/decision.h"

namespace detfuse {

/// Imports the nodes that the outputs depend on. `path` is the model's file or, if it has none, the
/// folder of its external data. A pooler that was not made one op is added to `refusals`.
StatusOr<Graph> ImportOnnx(std::string bytes, const Path& path, const LoadOptions& options,
                           std::vector<Refusal>& refusals);

}  // namespace detfuse
