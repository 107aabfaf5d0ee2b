// How passes change a graph: they replace nodes one at a time, and convert operands.
#pragma once

#include "ir/builder.h"
#include "ops/ops.h"

namespace detfuse {

/// `rule(builder, node)` returns the node's replacement, which it may build, or null.
template <class Rule>
Status RewriteEach(Graph& graph, const Rule& rule) {
  Status status;
  graph.Rewrite([&](Graph::Position node) -> Node* {
    Builder builder(graph, node);
    builder.set_source(LabelOf(*node));
    const StatusOr<Node*> replacement = rule(builder, *node);
    status.Update(replacement.status());
    return replacement.value_or(nullptr);
  });
  return status;
}

/// Inserts `copy(value)` before `position`.
Node* InsertCopy(Graph& graph, Graph::Position position, Node* value, DType dtype, Layout layout);

/// Converts operands, each to a given type and layout only once.
class Conversions {
 public:
  explicit Conversions(Graph& graph) : graph_(graph) {}

  /// Makes `operand`, which belongs to `*user`, name a converted value. A constant is converted
  /// here and now; anything else gets a `copy`. Visit users in order.
  Status Apply(Graph::Position user, Node*& operand, DType dtype, Layout layout);

 private:
  Graph& graph_;
  absl::flat_hash_map<std::tuple<const Node*, DType, Layout>, Node*> made_;
};

}  // namespace detfuse
