// Runs a graph on the host with plain loops and float64 sums: the answer that kernels are held to.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace detfuse {

struct Results {
  std::vector<Tensor> outputs;
  int64_t invalid_boxes = 0;  // Boxes that were not finite or named no image.
};

/// Either may be null.
struct Watcher {
  std::function<void(const Node&, std::vector<Tensor>& operands)> before = nullptr;
  std::function<void(const Node&, const Tensor& value)> after = nullptr;
};

/// Groups and layouts are ignored. `threads` of 0 means one a core.
StatusOr<Results> Interpret(const Graph& graph, const std::vector<Tensor>& inputs, int threads = 0,
                            const Watcher& watcher = {});

/// The value of one node for these operands. `bindings` has the symbols that it holds.
StatusOr<Tensor> EvaluateOn(const Node& node, std::vector<Tensor> operands,
                            const Bindings& bindings = {});

/// Whether a node is cheap, and depends on constants alone.
bool IsConstantExpression(const Node& node);

}  // namespace detfuse
