// Pointwise ops. A new one is a row of the table at the end.
#include <algorithm>

#include "ops/device/formula.cuh"
#include "ops/ops.h"

namespace detfuse {
namespace {

using enum Condition::Relation;
using enum Formula::Kind;

constexpr int kMaxOperands = 6;

Status CheckTypes(const Node& node) {
  const Takes takes = node.op->takes;
  const bool floats =
      takes == Takes::kEither ? IsFloat(node.data().type.dtype) : takes == Takes::kFloats;
  for (int i = 0; takes != Takes::kAny && i < std::ssize(node.operands); ++i) {
    const Type& type = node.operands[i]->type;
    const bool condition = i < node.op->data_operand;
    if (condition ? type.dtype == DType::kBool : IsFloat(type.dtype) == floats) continue;
    return InvalidArgumentError("it computes on ",
                                condition ? "a bool condition"
                                : floats  ? "floats"
                                          : "integers",
                                ", but operand ", i, " is ", type);
  }
  return {};
}

StatusOr<Shape> PointwiseShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckTypes(node));
  std::vector<Shape> shapes(node.operands.size());
  for (int i = 0; i < std::ssize(shapes); ++i) {
    if (!IsPerChannel(node, i)) shapes[i] = node.operands[i]->type.shape;
  }
  Shape shape = BroadcastShapes(shapes, valid);
  for (int i = 1; IsPerChannel(node, i); ++i) {
    const std::string& role = node.op->per_channel[i - 1];
    if (shape.size() < 2) return InvalidArgumentError("the first operand has no channel axis");
    RETURN_IF_ERROR(CheckFloat(*node.operands[i], role, 1));
    valid.Require(
        {Cat("the length of the ", role), node.operands[i]->type.shape[0], kEquals, shape[1]});
  }
  return shape;
}

StatusOr<Shape> QuantiserShape(const Node& node, Decision& valid) {
  if (!IsFloat(node.data().type.dtype))
    return InvalidArgumentError("the scale is ", node.data().type);
  return PointwiseShape(node, valid);
}

template <class T>
T Compute(const Formula& formula, const T* operands) {
  if (formula.kind == kOperand) return operands[formula.operand];
  if (formula.kind == kNumber) return static_cast<T>(formula.number);
  T x[3] = {};
  for (size_t i = 0; i < formula.arguments.size(); ++i)
    x[i] = Compute(formula.arguments[i], operands);
  return formula::Apply(formula.kind, x);
}

template <class T>
void EvaluateAs(Evaluation& e) {
  std::vector<Tensor> operands;
  operands.reserve(e.operands.size());
  for (const Tensor& operand : e.operands)
    operands.push_back(Broadcast(operand, e.result.shape, FirstAxis(e.node, operands.size())));
  T* out = e.result.as<T>();
  ForEachIndex(e.result.shape, [&](const Ints& index) {
    T values[kMaxOperands];
    for (size_t i = 0; i < operands.size(); ++i) values[i] = operands[i].at<T>(index);
    *out++ = Compute(*e.node.op->formula, values);
  });
}

void EvaluatePointwise(Evaluation& e) {
  if (e.node.op->formula->kind == kOperand) return CopyElements(e.operands[0], e.result);
  ComputesInFloat(e.node) ? EvaluateAs<float>(e) : EvaluateAs<int64_t>(e);
}

OpDef Row(OpId id, const char* operands, const Formula& formula, std::string summary,
          Takes takes = Takes::kFloats, int traits = 0) {
  return {.name = id,
          .kind = OpKind::kPointwise,
          .operands = operands,
          .summary = std::move(summary),
          .shape = PointwiseShape,
          .evaluate = EvaluatePointwise,
          .traits = traits,
          .formula = formula,
          .takes = takes};
}

OpDef PerChannel(OpDef op, std::vector<std::string> roles) {
  op.per_channel = std::move(roles);
  return op;
}

OpDef Test(OpId id, const Formula& formula, std::string summary) {
  OpDef op = Row(id, "x, y", formula, std::move(summary), Takes::kEither);
  op.result = DType::kBool;
  return op;
}

OpDef TypedByOperand1(OpDef op, decltype(OpDef::shape) shape) {
  op.data_operand = 1;
  op.shape = shape;
  return op;
}

Formula Clamp(const Formula& x, const Formula& low, const Formula& high) {
  return {kMin, {{kMax, {x, low}}, high}};
}

}  // namespace

int FirstAxis(const Node& node, int operand) {
  return IsPerChannel(node, operand) ? 1 : node.type.rank() - node.operands[operand]->type.rank();
}

bool ComputesInFloat(const Node& node) {
  return std::ranges::any_of(node.operands, [](const Node* in) { return IsFloat(in->type.dtype); });
}

std::vector<OpDef> PointwiseOps() {
  using enum Takes;
  const auto in = Formula::Operand;
  const Formula x = in(0), y = in(1), equal(kEqual, {x, y}), less(kLess, {x, y});
  // Unlike `exp(x) - 1`, it keeps a small `x`'s digits.
  const Formula tanh_half(kTanh, {x * 0.5f}), expm1 = tanh_half * 2.0f / (1.0f - tanh_half);
  return {
      Row(op::kCopy, "x", x,
          "`x` in another layout or type. Floats stay floats, and integers stay integers", kEither),
      Row(op::kCast, "x", x,
          "`x` in the stated type. A float rounds toward zero, and becomes the least i32 or i64 if "
          "it is NaN or does not fit",
          kAny, kMonotonic),
      Row(op::kAdd, "x, y", x + y, "`x + y`", kEither, kMonotonic),
      Row(op::kSub, "x, y", x - y, "`x - y`", kEither, kMonotonic),
      Row(op::kMul, "x, y", x * y, "`x * y`", kEither, kMonotonic),
      Row(op::kDiv, "x, y", x / y, "`x / y`. Integers round toward zero, and give 0 where `y` is 0",
          kEither, kMonotonic),
      Row(op::kMod, "x, y", {kMod, {x, y}},
          "The remainder, with the sign of `y`, or 0 where that is 0", kIntegers),
      Row(op::kMin, "x, y", {kMin, {x, y}}, "The smaller", kEither, kMonotonic),
      Row(op::kMax, "x, y", {kMax, {x, y}}, "The larger", kEither, kMonotonic),
      Row(op::kNeg, "x", x * -1.0f, "`-x`", kEither),
      Row(op::kAbs, "x", Formula(kMax, {x, x * -1.0f}) + 0.0f, "The magnitude", kEither),
      Row(op::kExp, "x", {kExp, {x}}, "e to the power `x`"),
      Row(op::kLog, "x", {kLog, {x}}, "The natural logarithm", kFloats, kMonotonic),
      Row(op::kLog2, "x", {kLog2, {x}}, "The logarithm to base 2, exact at powers of two", kFloats,
          kMonotonic),
      Row(OpId("sin"), "x", {kSin, {x}}, "The sine, of an angle of any size"),
      Row(OpId("cos"), "x", {kCos, {x}}, "The cosine, of an angle of any size"),
      Row(OpId("pow"), "x, y", {kPow, {x, y}}, "`x` to the power `y`, as in C"),
      Row(OpId("fmod"), "x, y", {kFmod, {x, y}}, "The remainder, with the sign of `x`"),
      Row(OpId("sign"), "x",
          {kSelect, {{kLess, {0.0f, x}}, 1.0f, {kSelect, {{kLess, {x, 0.0f}}, -1.0f, x}}}},
          "1 or -1, or `x` where that is 0", kEither),
      Row(op::kSqrt, "x", {kSqrt, {x}}, "The square root", kFloats, kMonotonic),
      Row(op::kFloor, "x", {kFloor, {x}}, "Rounds down", kFloats, kMonotonic | kWhole),
      Row(op::kCeil, "x", Formula(kFloor, {x * -1.0f}) * -1.0f, "Rounds up", kFloats,
          kMonotonic | kWhole),
      Row(op::kRound, "x", {kRound, {x}}, "Rounds to nearest, ties to even", kFloats,
          kMonotonic | kWhole),
      Test(op::kEqual, equal, "`x == y`, as a bool"),
      Test(op::kLess, less, "`x < y`, as a bool"),
      Test(op::kLessEqual, less + equal, "`x <= y`, as a bool"),
      TypedByOperand1(Row(op::kWhere, "condition, x, y", {kSelect, {in(0), in(1), in(2)}},
                          "`x` where the bool `condition` holds, else `y`", kEither),
                      PointwiseShape),
      PerChannel(
          Row(op::kBiasAdd, "x, bias", x + y, "Adds a vector along axis 1. Its length must match"),
          {"bias"}),
      PerChannel(Row(op::kBatchNorm, "x, scale, bias, mean, variance, epsilon",
                     (x - in(3)) * (in(1) / Formula(kSqrt, {in(4) + in(5)})) + in(2),
                     "Batch norm for inference. `scale`, `bias`, `mean` and `variance` are vectors "
                     "along axis 1"),
                 {"scale", "bias", "mean", "variance"}),
      Row(op::kRelu, "x", {kMax, {x, 0.0f}}, "`max(x, 0)`", kFloats, kMonotonic),
      Row(op::kPrelu, "x, slope", {kSelect, {{kLess, {x, 0.0f}}, x * y, x}},
          "`x * slope` where `x` is negative"),
      Row(op::kElu, "x, alpha", {kSelect, {{kLess, {x, 0.0f}}, expm1 * y, x}},
          "`(exp(x) - 1) * alpha` where `x` is negative"),
      Row(op::kClip, "x, low, high", Clamp(x, in(1), in(2)), "`min(max(x, low), high)`", kEither,
          kMonotonic),
      Row(op::kSigmoid, "x", {kSigmoid, {x}}, "`1 / (1 + exp(-x))`"),
      Row(op::kTanh, "x", {kTanh, {x}}, "The hyperbolic tangent"),
      Row(op::kHardSigmoid, "x, alpha, beta", Clamp(x * in(1) + in(2), 0, 1),
          "`clip(x * alpha + beta, 0, 1)`"),
      Row(op::kHardSwish, "x", x * Clamp(x * (1.0f / 6) + 0.5f, 0, 1),
          "`x * clip(x / 6 + 0.5, 0, 1)`"),
      TypedByOperand1(Row(op::kQuantize, "x, scale, zero, low, high",
                          Clamp(Formula(kRound, {x / y}) + in(2), in(3), in(4)),
                          "`clip(round(x / scale) + zero, low, high)`, in the stated type", kAny),
                      QuantiserShape),
      TypedByOperand1(
          Row(op::kDequantize, "x, scale, zero", (x - in(2)) * y, "`(x - zero) * scale`", kAny),
          QuantiserShape),
  };
}

}  // namespace detfuse
