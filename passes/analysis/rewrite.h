// How passes change a graph: they replace nodes one at a time, and convert operands.
#pragma once

#include "ir/builder.h"
#include "ops/ops.h"

namespace detfuse {

/// Visits the nodes in order. `rule` returns the node that later uses shall name instead, or null.
/// What it builds goes before the visited node, which stays in the graph.
Status RewriteEach(Graph& graph, const std::function<StatusOr<Node*>(Builder&, Node&)>& rule);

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
