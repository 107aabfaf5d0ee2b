// Shape arithmetic, done at import. A small tensor whose elements follow from the shapes is an
// `extents` node or a constant, and so is whatever is computed from such tensors alone.
#pragma once

#include "ir/builder.h"

namespace detfuse {

/// The elements in row-major order, if they are whole numbers that are known before any call.
std::optional<Shape> KnownElements(const Node& node);

/// As `Scale`, in a simpler form where there is one.
Dim Scaled(const Dim& extent, float factor, bool divides = false);

class ExtentFolder {
 public:
  /// `symbols` are the names that are taken.
  ExtentFolder(Builder& builder, std::set<std::string>& symbols)
      : builder_(builder), symbols_(symbols) {}

  /// Records that no extent of `shape` is negative.
  void Learn(const Shape& shape);

  /// A tensor of these elements.
  StatusOr<Node*> Make(const Shape& values, const Shape& shape, DType dtype = DType::kI64);
  /// The same for the value of `node` if it is known, and else `node`.
  StatusOr<Node*> Fold(Node* node);

  /// The elements of a small fp32 tensor that follows from constants and shapes, each as its bits.
  /// `InFloats` computes with those.
  std::optional<Shape> Floats(const Node& node) const;

  // These are exact, and as simple as what is known allows.
  Dim Least(const Dim& a, const Dim& b) const;
  Dim Greatest(const Dim& a, const Dim& b) const;
  /// 1 or 0.
  Dim Less(const Dim& a, const Dim& b) const;

 private:
  bool IsNonNegative(const Dim& dim) const;
  std::optional<Dim> Compute(const Formula& formula, const Shape& operands, bool in_float);
  std::optional<Shape> FoldPointwise(const Node& node, const std::vector<Shape>& operands);
  std::optional<Shape> FoldRounding(const Node& node);

  std::optional<Shape> FoldFloats(const Node& node);
  Dim Name(const Dim& extent);

  Builder& builder_;
  std::set<std::string>& symbols_;
  NodeMap<Shape>
      floats_;  // Of the nodes that compute on sizes, and whose values need not be whole.
  // For an expression with no constant term, the least one with which it cannot be negative.
  absl::flat_hash_map<std::string, int64_t> margins_;
};

}  // namespace detfuse
