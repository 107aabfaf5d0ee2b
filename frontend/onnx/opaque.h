// The types of the results of nodes that cannot be imported, so that those after them can be.
#pragma once

#include "frontend/onnx/proto.h"
#include "ir/graph.h"

namespace detfuse {

/// A type of which only a run tells some extents.
struct Outline {
  DType dtype = DType::kF32;
  std::vector<std::optional<Dim>> shape;

  static Outline Of(const Type& type) {
    return {type.dtype, {type.shape.begin(), type.shape.end()}};
  }
};

/// For as many of the first results as the operator's definition tells. An input that is absent or
/// unknown is null.
std::vector<Outline> OutlineResults(const onnx::NodeProto& proto, const std::vector<Node*>& inputs);

}  // namespace detfuse
