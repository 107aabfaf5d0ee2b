// Operators on quantised tensors, each as the QDQ that it stands for: its operands are dequantised,
// the operator on floats is applied, and the result is quantised.
#include "frontend/onnx/node.h"
#include "ops/term.h"

namespace detfuse {
namespace {

// Imports another operator in the node's place, and hands it the attributes that are still unread.
StatusOr<Node*> ImportAs(Import& node, const std::string& op, std::vector<Node*> inputs,
                         int opset = 0) {
  onnx::NodeProto proto{.name = node.proto.name,
                        .op_type = op,
                        .input = node.proto.input,
                        .output = node.proto.output,
                        .opset = opset != 0 ? opset : node.opset};
  for (const Import::Proto& attribute : node.proto.attribute) {
    if (node.Read(attribute.name, static_cast<Import::Proto::AttributeType>(attribute.type)))
      proto.attribute.push_back(attribute);
  }
  ASSIGN_OR_RETURN(const std::vector<Node*> results,
                   ImportNode(proto, std::move(inputs), node.state));
  return results[0];
}

// A scale or a zero point, shaped to broadcast. A vector runs along `axis` of a tensor of `rank`.
StatusOr<Node*> Parameter(const Import& node, Node* given, int rank, int axis) {
  if (given == nullptr) return node.Scalar(0);
  Shape shape = given->type.shape;
  if (Product(shape) == 1) return node.Reshape(given, {});
  if (shape.size() == 1 && axis >= 0) shape.resize(std::max(rank - axis, 1), 1);
  return node.Reshape(given, shape);
}

StatusOr<Node*> Dequantised(const Import& node, Node* x, Node* scale, Node* zero, int axis = -1) {
  if (x == nullptr || scale == nullptr)
    return InvalidArgumentError("an operand or a scale is missing");
  if (IsFloat(x->type.dtype)) return InvalidArgumentError("it takes integers, not ", x->type);
  ASSIGN_OR_RETURN(scale, Parameter(node, scale, x->type.rank(), axis));
  ASSIGN_OR_RETURN(zero, Parameter(node, zero, x->type.rank(), axis));
  return node.Add(op::kDequantize, {x, scale, zero}, {}, DType::kF32);
}

// Input `i`, which its scale and its zero point follow.
StatusOr<Node*> Operand(const Import& node, size_t i, int axis = -1) {
  return Dequantised(node, node.Optional(i), node.Optional(i + 1), node.Optional(i + 2), axis);
}

// A bias is in the unit of the products, whose factors' scales are inputs 1 and 4.
StatusOr<Node*> Bias(const Import& node, size_t i) {
  if (node.Optional(i) == nullptr) return nullptr;
  ASSIGN_OR_RETURN(Node * unit,
                   node.Add(op::kMul, {node.inputs[1], node.inputs[4]}, {}, DType::kF32));
  return Dequantised(node, node.inputs[i], unit, nullptr);
}

StatusOr<Node*> Quantised(const Import& node, Node* x, Node* scale, Node* zero, DType type) {
  if (scale == nullptr) return InvalidArgumentError("the scale of its result is missing");
  if (type != DType::kI8 && type != DType::kU8)
    return InvalidArgumentError("it must give i8 or u8, not ", type);
  ASSIGN_OR_RETURN(scale, Parameter(node, scale, 0, -1));
  ASSIGN_OR_RETURN(zero, Parameter(node, zero, 0, -1));
  if (scale->type.rank() > 0 || zero->type.rank() > 0)
    return InvalidArgumentError("its result must have one scale and one zero point");
  const float least = type == DType::kI8 ? -128 : 0;
  return node.Add(op::kQuantize, {x, scale, zero, node.Scalar(least), node.Scalar(least + 255)}, {},
                  type);
}

// By the scale at input `i` and the zero point after it.
StatusOr<Node*> Result(const Import& node, const StatusOr<Node*>& x, size_t i) {
  RETURN_IF_ERROR(x.status());
  Node* zero = node.Optional(i + 1);
  return Quantised(node, *x, node.Optional(i), zero, zero ? zero->type.dtype : node.dtype());
}

StatusOr<Node*> Conv(Import& node) {
  ASSIGN_OR_RETURN(Node * map, Operand(node, 0));
  ASSIGN_OR_RETURN(Node * filter, Operand(node, 3, 0));
  ASSIGN_OR_RETURN(Node * bias, Bias(node, 8));
  return Result(node, ImportAs(node, "Conv", {map, filter, bias}), 6);
}

StatusOr<Node*> MatMul(Import& node) {
  ASSIGN_OR_RETURN(Node * a, Operand(node, 0, node.rank() - 2));
  ASSIGN_OR_RETURN(Node * b, Operand(node, 3));
  return Result(node, ImportAs(node, "MatMul", {a, b}), 6);
}

// Here `alpha` scales the bias too. Without a scale for the result, that stays a float.
StatusOr<Node*> Gemm(Import& node) {
  const float alpha = node.Float("alpha", 1);
  const auto transposes = [](const Import::Proto& it) { return it.name == "transB" && it.i != 0; };
  ASSIGN_OR_RETURN(Node * a, Operand(node, 0));
  ASSIGN_OR_RETURN(Node * b,
                   Operand(node, 3, std::ranges::any_of(node.proto.attribute, transposes) ? 0 : 1));
  ASSIGN_OR_RETURN(Node * bias, Bias(node, 6));
  ASSIGN_OR_RETURN(Node * y, ImportAs(node, "Gemm", {a, b, bias}));
  ASSIGN_OR_RETURN(y, alpha == 1 ? y : node.Add(op::kMul, {y, node.Scalar(alpha)}));
  return node.Optional(7) ? Result(node, y, 7) : y;
}

// The operands come first and then their zero points. The sums are taken in fp32.
OnnxRule OfIntegers(const std::string& op, const std::string& becomes) {
  const auto build = [op](Import& node) -> StatusOr<Node*> {
    const bool conv = op == "Conv";
    ASSIGN_OR_RETURN(Node * a, Dequantised(node, node.inputs[0], node.Scalar(1), node.Optional(2),
                                           conv ? -1 : node.rank() - 2));
    ASSIGN_OR_RETURN(Node * b, Dequantised(node, node.inputs[1], node.Scalar(1), node.Optional(3),
                                           conv ? 0 : -1));
    ASSIGN_OR_RETURN(Node * sums, ImportAs(node, op, {a, b}));
    ASSIGN_OR_RETURN(sums, node.Add(op::kRound, {sums}));
    return node.Add(op::kCast, {sums}, {}, DType::kI32);
  };
  return {2, 4, build, Cat("dequantize, ", becomes, ", cast"), "Its sums are in float32"};
}

// An empty range has the scale 1, as in ONNX Runtime.
StatusOr<Node*> DynamicQuantize(Import& node) {
  ASSIGN_OR_RETURN(Node * flat,
                   node.Reshape(node.inputs[0], node.rank() == 0 ? Shape{1} : node.shape()));
  const auto end = [&](OpId bound, ReduceMode mode) {
    const Attributes all = {{attr::kAxes, AllAxes(flat->type.rank())}, {attr::kReduceMode, mode}};
    const Term extreme = Term::Of(op::kReduce, {{node.state.builder, flat}}, all);
    return Term::Of(op::kReshape, {Term::Of(bound, {extreme, 0})}, {{attr::kShape, {}}});
  };
  const Term low = end(op::kMin, ReduceMode::kMin), high = end(op::kMax, ReduceMode::kMax);
  const Term empty = Term::Of(op::kEqual, {low, high});
  const Term step = Term::Of(op::kWhere, {empty, 1, (high - low) / 255});
  ASSIGN_OR_RETURN(Node * scale, step.RoundedTo(DType::kF32));
  ASSIGN_OR_RETURN(Node * below, (0 - low).RoundedTo(DType::kF32));
  ASSIGN_OR_RETURN(Node * zero, Quantised(node, below, scale, nullptr, DType::kU8));
  node.later_outputs = {scale, zero};
  return Quantised(node, node.inputs[0], scale, zero, DType::kU8);
}

StatusOr<Node*> Concat(Import& node) {
  std::vector<Node*> pieces;
  for (size_t i = 2; i < node.inputs.size(); i += 3) {
    ASSIGN_OR_RETURN(pieces.emplace_back(), Operand(node, i));
  }
  return Result(node, ImportAs(node, "Concat", pieces), 0);
}

StatusOr<Node*> Where(Import& node) {
  ASSIGN_OR_RETURN(Node * x, Operand(node, 1));
  ASSIGN_OR_RETURN(Node * y, Operand(node, 4));
  return Result(node, ImportAs(node, "Where", {node.inputs[0], x, y}), 7);
}

// Each operand has a scale and a zero point, and those of the result come last.
OnnxRule Plain(const std::string& op, size_t count, const std::string& becomes) {
  const auto build = [op, count](Import& node) -> StatusOr<Node*> {
    if (node.Int("channels_last", 0) != 0)
      return InvalidArgumentError("channels_last is not supported");
    const int opset = op == "Softmax" && node.Int("opset", 13) < 13 ? 11 : 13;
    std::vector<Node*> operands(count);
    for (size_t i = 0; i < count; ++i) {
      ASSIGN_OR_RETURN(operands[i], Operand(node, 3 * i));
    }
    return Result(node, ImportAs(node, op, operands, opset), 3 * count);
  };
  return {2, 3 * count + 2, build, Cat("dequantize, ", becomes, ", quantize")};
}

OnnxRule Alias(const std::string& op, const std::string& becomes) {
  return {2, 3, [op](Import& node) { return ImportAs(node, op, node.inputs, 13); }, becomes};
}

}  // namespace

OnnxRules QuantisedRules() {
  return {
      {"ConvInteger", OfIntegers("Conv", "conv")},
      {"DynamicQuantizeLinear", {1, 1, DynamicQuantize, "reduce, quantize"}},
      {"MatMulInteger", OfIntegers("MatMul", "matmul")},
      {"QLinearConv", {8, 9, Conv, "dequantize, conv, quantize"}},
      {"QLinearMatMul", {8, 8, MatMul, "dequantize, matmul, quantize"}},
      {"com.microsoft::DequantizeLinear", Alias("DequantizeLinear", "dequantize")},
      {"com.microsoft::QGemm", {5, 9, Gemm, "dequantize, matmul, quantize"}},
      {"com.microsoft::QLinearAdd", Plain("Add", 2, "add")},
      {"com.microsoft::QLinearAveragePool", Plain("AveragePool", 1, "avg_pool")},
      {"com.microsoft::QLinearConcat", {5, kAnyInputs, Concat, "dequantize, concat, quantize"}},
      {"com.microsoft::QLinearGlobalAveragePool", Plain("GlobalAveragePool", 1, "reduce")},
      {"com.microsoft::QLinearLeakyRelu", Plain("LeakyRelu", 1, "prelu")},
      {"com.microsoft::QLinearMul", Plain("Mul", 2, "mul")},
      {"com.microsoft::QLinearSigmoid", Plain("Sigmoid", 1, "sigmoid")},
      {"com.microsoft::QLinearSoftmax", Plain("Softmax", 1, "softmax")},
      {"com.microsoft::QLinearWhere", {9, 9, Where, "dequantize, where, quantize"}},
      {"com.microsoft::QuantizeLinear", Alias("QuantizeLinear", "quantize")},
  };
}

}  // namespace detfuse
