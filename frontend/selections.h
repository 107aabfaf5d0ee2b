// Rows that a mask picks, as in `out[mask] = f(x[mask])`.
//
// How many there are depends on the data, which no plan can follow. So the picked rows are imported
// with a symbol for their number, and when they are put back, `f` is built again for all the rows
// and the assignment becomes `where(mask, f(x), out)`. Rows that are not put back are refused.
#pragma once

#include "ir/builder.h"

namespace detfuse {

class Selections {
 public:
  explicit Selections(Builder& builder) : builder_(builder) {}

  /// The coordinates of the true elements, one in each row. `mask` may vary along axis 0 alone.
  StatusOr<Node*> NonZero(Node* mask);
  /// How many elements of `mask` are true, if `NonZero` has seen it.
  std::optional<Dim> Count(const Node& mask) const;

  /// Whether `indices` is a result of `NonZero` in some shape.
  static bool Picks(const Node& indices);
  StatusOr<Node*> TakeRows(Node* data, Node* indices);
  /// `by_element` is for ScatterElements along axis 0; otherwise `indices` are as for ScatterND.
  StatusOr<Node*> PutRows(Node* base, Node* indices, Node* rows, bool by_element);

  /// The source of a `NonZero` whose rows `graph` still uses apart, and the last node that does.
  std::optional<std::pair<std::string, const Node*>> FindStray(const Graph& graph) const;

 private:
  StatusOr<Node*> WithRows(Node* value, const Dim& count);
  StatusOr<Node*> ForAllRows(Node* value, const Node& nonzero, NodeMap<Node*>& made, int depth);

  Builder& builder_;
  std::map<std::string, Dim> counts_;           // By what the mask computes.
  std::map<std::string, std::string> sources_;  // By the symbol of the count.
};

}  // namespace detfuse
