// ONNX to IR.
#pragma once

#include <map>

#include "ir/graph.h"
#include "runtime/file.h"

namespace detfuse {

inline constexpr int kFirstOpset = 10, kLastOpset = 22;

/// Shapes that replace those which a model gives its inputs, by name.
using InputShapes = std::map<std::string, Shape>;

/// Imports the nodes that the outputs depend on. External tensor data is looked for in `folder`.
StatusOr<Graph> ImportOnnx(std::string_view bytes, const Path& folder = {},
                           const InputShapes& shapes = {});

}  // namespace detfuse
