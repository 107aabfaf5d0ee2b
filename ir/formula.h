// The arithmetic of a pointwise op, written once. The interpreter evaluates it and each back end
// prints it.
#pragma once

#include <utility>
#include <vector>

#include "ir/formula_kind.h"

namespace detfuse {

/// An expression in fp32 or in wrapping 64-bit integers. Every step rounds; none is contracted into
/// a fused multiply-add.
struct Formula {
  using Kind = FormulaKind;

  Kind kind = Kind::kNumber;
  std::vector<Formula> arguments;
  int operand = 0;
  float number = 0;

  Formula(float number) : number(number) {}
  Formula(Kind kind, std::vector<Formula> arguments)
      : kind(kind), arguments(std::move(arguments)) {}
  static Formula Operand(int index) {
    Formula formula(Kind::kOperand, {});
    formula.operand = index;
    return formula;
  }

  friend Formula operator+(const Formula& a, const Formula& b) { return {Kind::kAdd, {a, b}}; }
  friend Formula operator-(const Formula& a, const Formula& b) { return {Kind::kSub, {a, b}}; }
  friend Formula operator*(const Formula& a, const Formula& b) { return {Kind::kMul, {a, b}}; }
  friend Formula operator/(const Formula& a, const Formula& b) { return {Kind::kDiv, {a, b}}; }
};

}  // namespace detfuse
