// Builds views in their simplest form. Folding views only renames elements, so it is exact.
#pragma once

#include "ir/builder.h"

namespace detfuse {

/// Axes of a reshape's operand and of its result that hold the same elements. None has extent 1.
struct AxisMatch {
  std::vector<int> from, to;
};

/// The finest matches that can be proved, in order.
std::vector<AxisMatch> MatchAxes(const Shape& from, const Shape& to);

/// Whether a reshape merges no axes. It is then a view of any strides.
bool OnlySplits(const Shape& from, const Shape& to);

/// Whether `node` is a reshape that only adds and removes axes of extent 1.
bool MovesUnitAxes(const Node& node);

/// A simpler node with the value of the view `node`, or null.
StatusOr<Node*> FoldView(Builder& builder, Node& node);

// Each of these adds a view and folds it.
StatusOr<Node*> Reshape(Builder& builder, Node* x, Shape shape);
StatusOr<Node*> Expand(Builder& builder, Node* x, Shape shape);
StatusOr<Node*> Transpose(Builder& builder, Node* x, Ints perm);
StatusOr<Node*> Concat(Builder& builder, std::vector<Node*> pieces, int64_t axis);
StatusOr<Node*> Slice(Builder& builder, Node* x, int64_t axis, Dim start, Dim count,
                      int64_t step = 1);

}  // namespace detfuse
