// Model files.
#pragma once

#include "frontend/onnx.h"

namespace detfuse {

/// Reads `.dfir` text or, under any other name, an ONNX model. Errors name the file.
StatusOr<Graph> LoadModel(const Path& path, const LoadOptions& options = {},
                          std::vector<Refusal>* refusals = nullptr);

/// The largest parts of an ONNX model that cannot be loaded whole.
StatusOr<std::vector<Part>> FindModelParts(const Path& path, const LoadOptions& options);

/// The text for `path` and, if the graph has large constants, a safetensors file beside it.
StatusOr<Files> SaveModel(const Graph& graph, const Path& path);

}  // namespace detfuse
