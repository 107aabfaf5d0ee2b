// Whether a plan would be faster than ONNX Runtime. Each check fails with the reason why not.
#pragma once

#include "ir/graph.h"

namespace detfuse {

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
