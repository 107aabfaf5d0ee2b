// Options under which a refused ONNX model, or a piece of it, does import.
#pragma once

#include "base/file.h"
#include "frontend/options.h"

namespace detfuse {

/// Each was tried.
struct Remedies {
  /// A cut with something in it that is worth a plan.
  struct Piece {
    std::vector<std::string> from, to;
    size_t nodes = 0;
  };

  size_t nodes = 0, refused = 0;
  /// Fixed shapes for the inputs, with which the whole model imports.
  std::map<std::string, Shape> shapes;
  /// What does not depend on a refused node, and what no refused node depends on.
  std::optional<Piece> before, after;
};

/// The arguments are those that `ImportOnnx` refused.
StatusOr<Remedies> FindRemedies(std::string_view bytes, const Path& path,
                                const LoadOptions& options);

}  // namespace detfuse
