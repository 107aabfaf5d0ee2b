// Float64 constants, which exporters write for Python's numbers and then cast.
//
// No kernel has the type, so all arithmetic on them is done at import. Each is an i64 constant of
// the same bits, which the rules that only move elements take as it is.
#pragma once

#include "ir/builder.h"

namespace detfuse {

class Doubles {
 public:
  explicit Doubles(Builder& builder) : builder_(builder) {}

  /// For any other use of the type.
  static Status Refusal();

  bool Holds(const Node* node) const { return held_.contains(node); }
  /// From i64 constants, or views of them, that hold the bits.
  StatusOr<Node*> Adopt(const Node& bits);
  /// Casts to float64, and from it.
  StatusOr<Node*> From(const Node& constant);
  StatusOr<Node*> To(const Node& held, DType type);
  /// `op` is an ONNX operator.
  StatusOr<Node*> Compute(const std::string& op, const std::vector<Node*>& inputs);

 private:
  StatusOr<Node*> Hold(StatusOr<Tensor> bits);
  StatusOr<Tensor> BitsOf(const Node& constant) const;

  Builder& builder_;
  NodeSet held_;
};

}  // namespace detfuse
