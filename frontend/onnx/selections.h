// What a mask picks, and the rows of `out[mask] = f(x[mask])`.
//
// When such rows are put back, `f` is built again for all the rows and the assignment becomes
// `where(mask, f(x), out)`. That needs no count, and is the form in which a pooler is recognised.
#pragma once

#include "ir/builder.h"

namespace detfuse {

class Selections {
 public:
  /// `symbols` are the names that are taken. `folds` tells whether the views of the rows may be
  /// folded into those of earlier nodes.
  Selections(Builder& builder, std::set<std::string>& symbols, bool folds)
      : builder_(builder), symbols_(symbols), folds_(folds) {}

  /// The coordinates of the elements that are not 0, one in each row. Equal masks share a count.
  StatusOr<Node*> NonZero(Node* mask);
  /// How many elements of a tensor of bools are true, if only a run can tell.
  std::optional<Dim> Count(const Node& mask);

  /// Whether `indices` is a result of `NonZero` in some shape.
  bool Picks(const Node& indices) const;
  /// Null unless the scatter puts whole rows back that can be computed for every row. `by_element`
  /// is for ScatterElements along axis 0; otherwise `indices` are as for ScatterND.
  Node* PutRows(Node* base, Node* indices, Node* rows, bool by_element);

 private:
  struct Picked {
    Node* nonzero;
    Shape row;  // Over which each row of the mask is repeated.
  };

  StatusOr<Node*> OfElements(Node* mask);

  Builder& builder_;
  std::set<std::string>& symbols_;
  const bool folds_;
  std::map<std::string, Node*> nonzeros_;  // By what the mask computes.
  NodeMap<Picked> picked_;                 // By the result of `NonZero`.
};

}  // namespace detfuse
