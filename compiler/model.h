// The files of models and of their tensors.
#pragma once

#include "base/file.h"
#include "frontend/options.h"

namespace detfuse {

bool IsArtifact(const Path& path);

/// Reads `.dfir` text or, under any other name, an ONNX model. Errors name the file.
StatusOr<Graph> LoadModel(const Path& path, const LoadOptions& options = {});

/// The same from memory. `model` is as `ReadFileBeside` takes it, for the weights that it names.
StatusOr<Graph> ParseModel(std::string_view bytes, bool is_text, const Path& model,
                           const LoadOptions& options);

/// `n,3,h,w`.
StatusOr<Shape> ParseShape(const std::string& extents);

/// The text for `path` and, if the graph has large constants, a safetensors file beside it.
StatusOr<Files> SaveModel(const Graph& graph, const Path& path);

/// `NAME.npy` for any name: separators, control characters and `%` become `%XX`, and a name too
/// long for a file system is cut and ends in a hash.
std::string TensorFileName(std::string_view name);

}  // namespace detfuse
