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
  /// `folds` tells whether the views of the rows may be folded into those of earlier nodes.
  Selections(Builder& builder, bool folds) : builder_(builder), folds_(folds) {}

  /// The coordinates of the true elements, one in each row. `mask` may vary along axis 0 alone.
  /// `asker` describes the model's node.
  StatusOr<Node*> NonZero(Node* mask, const std::string& asker);
  /// How many elements of a vector of bools are true.
  std::optional<Dim> Count(const Node& mask, const std::string& asker);

  /// Whether `indices` is a result of `NonZero` in some shape.
  static bool Picks(const Node& indices);
  StatusOr<Node*> TakeRows(Node* data, Node* indices, const std::string& asker);
  /// `by_element` is for ScatterElements along axis 0; otherwise `indices` are as for ScatterND.
  StatusOr<Node*> PutRows(Node* base, Node* indices, Node* rows, bool by_element);

  /// Fails if `graph` still uses an asker's rows apart, and names the last node that does.
  Status CheckPutBack(const Graph& graph) const;
  /// The askers whose rows no scatter has put back.
  std::set<std::string> NeverPutBack() const;

 private:
  Dim CountOf(const Node& rows, const std::string& asker);
  StatusOr<Node*> WithRows(Node* value, const Dim& count);
  StatusOr<Node*> ForAllRows(Node* value, const Node& nonzero, NodeMap<Node*>& made, int depth);

  Builder& builder_;
  const bool folds_;
  std::map<std::string, Dim> counts_;               // By what the mask computes.
  std::multimap<std::string, std::string> askers_;  // By the symbol of the count.
  std::set<std::string> put_back_;                  // Those symbols.
};

}  // namespace detfuse
