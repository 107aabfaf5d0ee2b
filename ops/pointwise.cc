// Pointwise ops. A new one is a row of the table at the end.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace detfuse {
namespace {

using enum Condition::Relation;
using enum Formula::Kind;

constexpr int kMaxOperands = 6;

// Scalar operands follow the vectors, so `per_channel` need not name them all.
bool IsPerChannel(const Node& node, int operand) {
  return operand >= 1 && operand <= std::ssize(node.op->per_channel);
}

StatusOr<Shape> PointwiseShape(const Node& node, Requirements& requirements) {
  const int count = node.operands.size();
  Shape shape;
  for (int i = 0; i < count; ++i) {
    const Type& type = node.operands[i]->type;
    if (!IsFloat(type.dtype) && !node.is("copy")) {
      return Invalid("it computes on floats, but operand ", i, " is ", type);
    }
    if (IsPerChannel(node, i)) continue;
    if (type.shape.size() > shape.size())
      shape.insert(shape.begin(), type.rank() - shape.size(), 1);
    for (int axis = 0; axis < type.rank(); ++axis) {
      Dim& extent = shape[shape.size() - type.rank() + axis];
      extent = Broadcast(extent, type.shape[axis]);
    }
  }
  for (int i = 0; i < count; ++i) {
    const Shape& operand = node.operands[i]->type.shape;
    if (IsPerChannel(node, i)) {
      const std::string& role = node.op->per_channel[i - 1];
      if (shape.size() < 2) return Invalid("the first operand has no channel axis");
      RETURN_IF_ERROR(CheckFloat(*node.operands[i], role, 1));
      RETURN_IF_ERROR(
          requirements.Add({Cat("the length of the ", role), operand[0], kEquals, shape[1]}));
      continue;
    }
    for (size_t axis = 0; axis < operand.size(); ++axis) {
      RETURN_IF_ERROR(
          requirements.Add({Cat("axis ", axis, " of operand ", i), operand[axis], kBroadcastsTo,
                            shape[shape.size() - operand.size() + axis]}));
    }
  }
  return shape;
}

float Compute(const Formula& formula, const float* operands) {
  float x[3] = {};
  for (size_t i = 0; i < formula.arguments.size(); ++i)
    x[i] = Compute(formula.arguments[i], operands);
  switch (formula.kind) {
    case kOperand:
      return operands[formula.operand];
    case kNumber:
      return formula.number;
    case kAdd:
      return x[0] + x[1];
    case kSub:
      return x[0] - x[1];
    case kMul:
      return x[0] * x[1];
    case kDiv:
      return x[0] / x[1];
    case kMin:
      return x[0] < x[1] || std::isnan(x[0]) ? x[0] : x[1];
    case kMax:
      return x[0] > x[1] || std::isnan(x[0]) ? x[0] : x[1];
    case kSqrt:
      return std::sqrt(x[0]);
    case kSigmoid:
      return 1 / (1 + std::exp(-static_cast<double>(x[0])));
    case kTanh:
      return std::tanh(x[0]);
    case kIfNegative:
      break;
  }
  return x[0] < 0 ? x[1] : x[2];
}

void EvaluatePointwise(Evaluation& e) {
  if (e.node.is("copy")) return CopyElements(e.operands[0], e.result);
  const int count = e.operands.size();
  std::vector<Ints> strides(count, Ints(e.result.rank()));
  for (int i = 0; i < count; ++i) {
    const Tensor& operand = e.operands[i];
    for (int axis = 0; axis < operand.rank(); ++axis) {
      strides[i][FirstAxis(e.node, i) + axis] =
          operand.shape[axis] == 1 ? 0 : operand.strides[axis];
    }
  }
  float* out = e.result.as<float>();
  ForEachIndex(e.result.shape, [&](const Ints& index) {
    float values[kMaxOperands];
    for (int i = 0; i < count; ++i)
      values[i] = e.operands[i].as<float>()[OffsetOf(index, strides[i])];
    *out++ = Compute(*e.node.op->formula, values);
  });
}

int CountOperands(const Formula& formula) {
  int count = formula.kind == kOperand ? formula.operand + 1 : 0;
  for (const Formula& argument : formula.arguments)
    count = std::max(count, CountOperands(argument));
  return count;
}

OpDef Row(std::string name, const Formula& formula, std::vector<std::string> per_channel = {}) {
  const int count = CountOperands(formula);
  return {std::move(name), OpKind::kPointwise, count, count,   {},
          PointwiseShape,  EvaluatePointwise,  0,     formula, std::move(per_channel)};
}

Formula Clamp(const Formula& x, const Formula& low, const Formula& high) {
  return {kMin, {{kMax, {x, low}}, high}};
}

}  // namespace

int FirstAxis(const Node& node, int operand) {
  return IsPerChannel(node, operand) ? 1 : node.type.rank() - node.operands[operand]->type.rank();
}

std::vector<OpDef> PointwiseOps() {
  const auto in = Formula::Operand;
  const Formula x = in(0);
  return {
      Row("copy", x),  // The only conversion of type or layout.
      Row("add", x + in(1)),
      Row("sub", x - in(1)),
      Row("mul", x * in(1)),
      Row("div", x / in(1)),
      Row("bias_add", x + in(1), {"bias"}),
      Row("batch_norm", (x - in(3)) * (in(1) / Formula(kSqrt, {in(4) + in(5)})) + in(2),
          {"scale", "bias", "mean", "variance"}),
      Row("relu", {kMax, {x, 0.0f}}),
      Row("prelu", {kIfNegative, {x, x * in(1), x}}),
      Row("clip", Clamp(x, in(1), in(2))),
      Row("sigmoid", {kSigmoid, {x}}),
      Row("tanh", {kTanh, {x}}),
      Row("hard_sigmoid", Clamp(x * in(1) + in(2), 0, 1)),
      Row("hard_swish", x * Clamp(x * (1.0f / 6) + 0.5f, 0, 1)),
  };
}

}  // namespace detfuse
