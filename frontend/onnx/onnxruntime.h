// What the provider must know of ONNX Runtime: where it computes an operator in a way of its own,
// and where it would be as fast as a plan. Each check fails with the reason to leave it the work.
#pragma once

#include "frontend/onnx/importer.h"

namespace detfuse {

/// What a call must meet for ONNX Runtime to agree with `made`, the nodes that `importer` has just
/// made of `proto`. Fails if ordinary calls may not.
StatusOr<std::vector<Condition>> OnnxRuntimeGuards(const onnx::NodeProto& proto, const Nodes& made,
                                                   Importer& importer);

/// For the nodes that were made of one operator. It fails for a kernel so slow that a part should
/// end there.
Status CheckKernelSpeed(const Nodes& made, bool cpu);

/// What a part has besides its graph.
struct PartBorder {
  size_t operators = 0;         // How many of the model's it stands for.
  std::set<std::string> edges;  // The model's own inputs and outputs.
  int64_t compared = 0;         // Weights that each run must compare with those of the plan.
};

/// For a whole part, on the CPU. If it would lose on small inputs, it adds a guard against those.
Status CheckPartSpeed(const Graph& graph, const PartBorder& border, std::vector<Condition>& guards);

}  // namespace detfuse
