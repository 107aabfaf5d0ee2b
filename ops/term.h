// Arithmetic that builds nodes, in which a composite op's decomposition is written.
#pragma once

#include "ir/builder.h"
#include "ops/ops.h"

namespace detfuse {

/// A node, a number, or the first failure to build a node. Each step computes in fp32 and is built
/// at once. C++ leaves the order of an operator's operands open, so let only one of them build.
class Term {
 public:
  Term(Builder& builder, Node* node) : builder_(&builder), node_(node) {}
  Term(double number) : number_(static_cast<float>(number)) {}

  /// One of `operands` must be more than a number.
  static Term Of(OpId op, const std::vector<Term>& operands, Attributes attributes = {}) {
    Term result = *std::ranges::find_if(operands, &Term::builder_);
    Builder& builder = *result.builder_;
    const auto nodes = TryListOf(operands, [&](const Term& term) {
      return term.builder_ ? term.node_ : builder.Constant(Tensor::Scalar(term.number_));
    });
    const DType type = Op(op).result.value_or(DType::kF32);
    result.node_ =
        nodes.ok() ? builder.Add(Op(op), *nodes, std::move(attributes), type) : nodes.status();
    return result;
  }
  friend Term operator+(const Term& a, const Term& b) { return Of(op::kAdd, {a, b}); }
  friend Term operator-(const Term& a, const Term& b) { return Of(op::kSub, {a, b}); }
  friend Term operator*(const Term& a, const Term& b) { return Of(op::kMul, {a, b}); }
  friend Term operator/(const Term& a, const Term& b) { return Of(op::kDiv, {a, b}); }

  /// Makes it the last step, which alone rounds to the composite op's type.
  StatusOr<Node*> RoundedTo(DType type) const {
    if (node_.ok()) (*node_)->type.dtype = type;
    return node_;
  }

 private:
  Builder* builder_ = nullptr;
  StatusOr<Node*> node_ = nullptr;
  float number_ = 0;
};

}  // namespace detfuse
