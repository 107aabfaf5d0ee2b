// ONNX to IR.
#pragma once

#include "frontend/options.h"
#include "passes/decision.h"
#include "runtime/file.h"

namespace detfuse {

/// Imports the nodes that the outputs depend on. External tensor data is looked for in `folder`.
/// A pooler that was not made one op is added to `refusals`.
StatusOr<Graph> ImportOnnx(std::string bytes, const Path& folder, const LoadOptions& options,
                           std::vector<Refusal>& refusals);

/// A connected piece of a model that holds only supported operators.
struct Part {
  std::vector<std::string> from, to;     // As in `LoadOptions`.
  std::map<std::string, int> operators;  // How many of each.
  int nodes = 0;
  std::vector<std::string> unshaped;  // Those of `from` that need a shape from the user.
  Status trial;                       // Of importing it, if none does.
};

/// The largest parts, the largest first. None if every node is supported.
StatusOr<std::vector<Part>> FindParts(std::string_view bytes, const Path& folder,
                                      const LoadOptions& options);

}  // namespace detfuse
