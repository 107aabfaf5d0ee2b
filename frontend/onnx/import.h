// ONNX to IR.
#pragma once

#include "base/file.h"
#include "frontend/options.h"
#include "ir/graph.h"

namespace detfuse {

/// Imports the nodes that the outputs depend on. `path` is the model's file or, if it has none, the
/// folder of its external data.
StatusOr<Graph> ImportOnnx(std::string bytes, const Path& path, const LoadOptions& options);

}  // namespace detfuse
