// Model files.
#pragma once

#include "frontend/onnx.h"

namespace detfuse {

/// Reads `.dfir` text or, under any other name, an ONNX model. Errors name the file.
StatusOr<Graph> LoadModel(const Path& path, const InputShapes& shapes = {});

/// The text for `path` and, if the graph has large constants, a safetensors file beside it.
StatusOr<Files> SaveModel(const Graph& graph, const Path& path);

}  // namespace detfuse
