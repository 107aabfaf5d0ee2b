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
  explicit ExtentFolder(Builder& builder) : builder_(builder) {}

  /// Records that no extent of `shape` is negative.
  void Learn(const Shape& shape);

  /// A tensor of these elements.
  StatusOr<Node*> Make(const Shape& values, const Shape& shape, DType dtype = DType::kI64);
  /// The same for the value of `node` if it is known, and else `node`.
  StatusOr<Node*> Fold(Node* node);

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

  Builder& builder_;
  // For an expression with no constant term, the least one with which it cannot be negative.
  absl::flat_hash_map<std::string, int64_t> margins_;
};

}  // namespace detfuse
