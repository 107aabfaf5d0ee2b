// Pointwise operators and matrix products.
#include <algorithm>
#include <limits>

#include "frontend/onnx/node.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

StatusOr<Node*> BatchNorm(Import& node) {
  // Before opset 14, only the outputs for the statistics say so.
  const auto& outputs = node.proto.output;
  if (node.Int("training_mode", 0) != 0 ||
      std::count(outputs.begin() + 1, outputs.end(), "") != std::ssize(outputs) - 1)
    return InvalidArgumentError("it is in training mode; export after eval()");
  node.Float("momentum", 0);
  std::vector<Node*> operands = node.inputs;
  operands.push_back(node.Scalar(node.Float("epsilon", 1e-5f)));
  return node.Add(op::kBatchNorm, operands);
}

StatusOr<Node*> Clip(Import& node) {
  const DType type = node.inputs[0]->type.dtype;
  if (!IsFloat(type)) {
    ASSIGN_OR_RETURN(Node * raised, node.Optional(1)
                                        ? node.Add(op::kMax, {node.inputs[0], node.inputs[1]})
                                        : node.inputs[0]);
    return node.Optional(2) ? node.Add(op::kMin, {raised, node.inputs[2]}) : raised;
  }
  // Whatever the type, since an fp16 file may keep fp32 between its nodes.
  const float largest = std::numeric_limits<float>::max();
  Node* low = node.Optional(1) ? node.inputs[1] : node.Scalar(node.Float("min", -largest));
  Node* high = node.Optional(2) ? node.inputs[2] : node.Scalar(node.Float("max", largest));
  return node.Add(op::kClip, {node.inputs[0], low, high});
}

StatusOr<Node*> Gelu(Import& node) {
  ASSIGN_OR_RETURN(const std::string form, node.Word("approximate", {"none", "tanh"}));
  return node.Add(form == "none" ? op::kGelu : op::kGeluTanh, node.inputs);
}

StatusOr<Node*> InType(const Import& node, Node* x, DType type) {
  return x->type.dtype == type ? x : node.Add(op::kCast, {x}, {}, type);
}

// For `CastLike` too.
StatusOr<Node*> Cast(Import& node) {
  node.Int("saturate", 1);  // These two are for 8-bit floats.
  node.Read("round_mode", Import::Proto::STRING);
  Doubles& doubles = node.state.doubles;
  Node *x = node.inputs[0], *like = node.Optional(1);
  const int64_t to = like ? 0 : node.Int("to", 0);
  if (to == onnx::TensorProto::DOUBLE || doubles.Holds(like)) return doubles.From(*x);
  ASSIGN_OR_RETURN(const DType type, like ? like->type.dtype : ImportDType(to));
  return doubles.Holds(x) ? doubles.To(*x, type) : InType(node, x, type);
}

StatusOr<Node*> Mod(Import& node) {
  if (node.Int("fmod", 0) != 0) return InvalidArgumentError("fmod is not supported");
  return node.Add(op::kMod, node.inputs);
}

StatusOr<Node*> Not(const Import& node, Node* x) {
  return node.Add(op::kEqual, {x, node.state.builder.Constant(Tensor::Integers({0}, {}))});
}

StatusOr<Node*> Xor(Import& node) {
  ASSIGN_OR_RETURN(Node * same, node.Add(op::kEqual, node.inputs));
  return Not(node, same);
}

// The input, its scale and its zero point, shaped to broadcast.
StatusOr<std::vector<Node*>> QuantiserOperands(Import& node) {
  if (node.Int("block_size", 0) != 0) return InvalidArgumentError("blocks are not supported");
  const int64_t stated = node.Int("axis", 1);
  std::vector<Node*> operands = {node.inputs[0]};
  for (Node* parameter : {node.inputs[1], node.Optional(2) ? node.inputs[2] : node.Scalar(0)}) {
    const bool scalar = Product(parameter->type.shape) == 1;
    ASSIGN_OR_RETURN(const int64_t axis, scalar ? 0 : NormalAxis(stated, node.rank()));
    ASSIGN_OR_RETURN(operands.emplace_back(),
                     scalar ? node.Reshape(parameter, {}) : node.Along(parameter, axis));
  }
  return operands;
}

StatusOr<Node*> Pow(Import& node) {
  ASSIGN_OR_RETURN(const Numbers powers, node.Floats(1));
  const float power = powers.size() == 1 && node.rank(1) <= node.rank() ? std::abs(powers[0]) : 0;
  Node *x = node.inputs[0], *result = x;
  if (!IsFloat(node.dtype()) || (power != 0.5f && power != 1 && power != 2 && power != 3))
    return InvalidArgumentError("it is supported only on floats, to a power of ±0.5, ±1, ±2 or ±3");
  const bool inverts = powers[0] < 0;
  if (power == 0.5f) {
    ASSIGN_OR_RETURN(result, node.Add(op::kSqrt, {x}, {}, node.TypeOfStep(!inverts)));
  }
  if (powers[0] == -0.5f) {  // The root of -0 is -0.
    ASSIGN_OR_RETURN(result, node.Add(op::kAbs, {result}));
  }
  for (int i = static_cast<int>(power); i > 1; --i) {
    ASSIGN_OR_RETURN(result,
                     node.Add(op::kMul, {result, x}, {}, node.TypeOfStep(i == 2 && !inverts)));
  }
  return inverts ? node.Add(op::kDiv, {node.Scalar(1), result}, {}, node.dtype()) : result;
}

// From opset 23 the division has a type of its own. Before, the text leaves that open, and ONNX
// Runtime divides in fp32.
Status DivideAsStated(Import& node, Node*& x, Node*& scale) {
  const int64_t stated = node.Int("precision", 0);
  ASSIGN_OR_RETURN(const DType type, stated != 0       ? ImportDType(stated)
                                     : node.opset < 23 ? DType::kF32
                                                       : scale->type.dtype);
  if (!IsFloat(type)) return InvalidArgumentError("it must divide floats, not ", type);
  if (type == DType::kF32) return {};
  const auto rounded = [&](Node* value) -> StatusOr<Node*> {
    ASSIGN_OR_RETURN(value, node.Add(op::kCast, {value}, {}, type));
    return InType(node, value, DType::kF32);
  };
  ASSIGN_OR_RETURN(x, rounded(x));
  ASSIGN_OR_RETURN(scale, rounded(scale));
  ASSIGN_OR_RETURN(x, node.Add(op::kDiv, {x, scale}));
  ASSIGN_OR_RETURN(x, rounded(x));
  scale = node.Scalar(1);
  return {};
}

StatusOr<Node*> Quantize(Import& node) {
  ASSIGN_OR_RETURN(std::vector<Node*> operands, QuantiserOperands(node));
  const int64_t stated = node.Int("output_dtype", 0);
  ASSIGN_OR_RETURN(const DType type, node.Optional(2) ? node.inputs[2]->type.dtype
                                     : stated == 0    ? DType::kU8
                                                      : ImportDType(stated));
  if (type != DType::kI8 && type != DType::kU8)
    return InvalidArgumentError("it must give i8 or u8, not ", type);
  if (stated != 0 && ImportDType(stated).value_or(DType::kF32) != type)
    return InvalidArgumentError("its output_dtype is not that of its zero point, ", type);
  RETURN_IF_ERROR(DivideAsStated(node, operands[0], operands[1]));
  node.Int("saturate", 1);
  const float least = type == DType::kI8 ? -128 : 0;
  operands.insert(operands.end(), {node.Scalar(least), node.Scalar(least + 255)});
  return node.Add(op::kQuantize, operands, {}, type);
}

StatusOr<Node*> Dequantize(Import& node) {
  ASSIGN_OR_RETURN(const std::vector<Node*> operands, QuantiserOperands(node));
  const int64_t stated = node.Int("output_dtype", 0);
  ASSIGN_OR_RETURN(const DType type,
                   stated == 0 ? node.inputs[1]->type.dtype : ImportDType(stated));
  return node.Add(op::kDequantize, operands, {}, type);
}

StatusOr<Node*> Gemm(Import& node) {
  std::vector<Node*> factors;
  for (const char* flag : {"transA", "transB"}) {
    Node* matrix = node.inputs[factors.size()];
    RETURN_IF_ERROR(CheckFloat(*matrix, "matrices", 2));
    ASSIGN_OR_RETURN(factors.emplace_back(),
                     node.Int(flag, 0) != 0 ? node.Transpose(matrix, {1, 0}) : matrix);
  }
  const auto scaled = [&](Node* x, float factor, bool last) {
    return factor == 1 ? x
                       : node.Add(op::kMul, {x, node.Scalar(factor)}, {}, node.TypeOfStep(last));
  };
  const float alpha = node.Float("alpha", 1), beta = node.Float("beta", 1);
  const bool adds = node.Optional(2) && beta != 0;
  ASSIGN_OR_RETURN(Node * product,
                   node.Add(op::kMatMul, factors, {}, node.TypeOfStep(alpha == 1 && !adds)));
  ASSIGN_OR_RETURN(product, scaled(product, alpha, !adds));
  if (!adds) return product;
  ASSIGN_OR_RETURN(Node * bias, scaled(node.inputs[2], beta, false));
  return node.Add(bias->type.shape == Shape{product->type.shape[1]} ? op::kBiasAdd : op::kAdd,
                  {product, bias}, {}, node.dtype());
}

// A vector is a row on the left and a column on the right, and its axis leaves the result.
StatusOr<Node*> MatMul(Import& node) {
  const bool row = node.rank(0) == 1, column = node.rank(1) == 1;
  ASSIGN_OR_RETURN(Node * a,
                   row ? node.Reshape(node.inputs[0], {1, node.shape(0)[0]}) : node.inputs[0]);
  ASSIGN_OR_RETURN(Node * b,
                   column ? node.Reshape(node.inputs[1], {node.shape(1)[0], 1}) : node.inputs[1]);
  ASSIGN_OR_RETURN(Node * product, node.Add(op::kMatMul, {a, b}));
  Shape shape = product->type.shape;
  if (row) shape.erase(shape.end() - 2);
  if (column) shape.pop_back();
  return node.Reshape(product, shape);
}

// The op's last operands are the operator's `attributes`, each given with its default.
OnnxRule SameAs(OpId op, const std::vector<std::pair<std::string, float>>& attributes = {}) {
  const auto build = [=](Import& node) {
    std::vector<Node*> operands = node.inputs;
    for (const auto& [name, fallback] : attributes)
      operands.push_back(node.Scalar(node.Float(name, fallback)));
    return node.Add(op, operands);
  };
  const size_t count = Op(op).operands.least - attributes.size();
  return {count, count, build, op};
}

OnnxRule Reversed(OpId op) {
  return {2, 2, [op](Import& node) { return node.Add(op, {node.inputs[1], node.inputs[0]}); }, op};
}

OnnxRule Repeated(OpId op) {
  const auto build = [op](Import& node) -> StatusOr<Node*> {
    Node* result = node.inputs[0];
    for (size_t i = 1; i < node.inputs.size(); ++i) {
      ASSIGN_OR_RETURN(result, node.Add(op, {result, node.inputs[i]}, {},
                                        node.TypeOfStep(i + 1 == node.inputs.size())));
    }
    return result;
  };
  return {1, kAnyInputs, build, op};
}

}  // namespace

OnnxRules MathRules() {
  return {
      {"Abs", SameAs(op::kAbs)},
      {"Add", SameAs(op::kAdd)},
      {"And", SameAs(op::kMin)},
      {"BatchNormalization", {5, 5, BatchNorm, "batch_norm", "Not in training mode"}},
      {"Cast", {1, 1, Cast, "cast", "From or to float64 only for constants"}},
      {"CastLike", {2, 2, Cast, "cast"}},
      {"Ceil", SameAs(op::kCeil)},
      {"Clip", {1, 3, Clip, "clip"}},
      {"DequantizeLinear", {2, 3, Dequantize, "dequantize", "For each tensor or each channel"}},
      {"Div", SameAs(op::kDiv)},
      {"Elu", SameAs(op::kElu, {{"alpha", 1}})},
      {"Equal", SameAs(op::kEqual)},
      {"Erf", SameAs(op::kErf)},
      {"Exp", SameAs(op::kExp)},
      {"Floor", SameAs(op::kFloor)},
      {"Gelu", {1, 1, Gelu, "gelu, gelu_tanh"}},
      {"Gemm", {2, 3, Gemm, "matmul, bias_add", "Of floats"}},
      {"Greater", Reversed(op::kLess)},
      {"GreaterOrEqual", Reversed(op::kLessEqual)},
      {"HardSigmoid", SameAs(op::kHardSigmoid, {{"alpha", 0.2f}, {"beta", 0.5f}})},
      {"HardSwish", SameAs(op::kHardSwish)},
      {"LeakyRelu", SameAs(op::kPrelu, {{"alpha", 0.01f}})},
      {"Less", SameAs(op::kLess)},
      {"LessOrEqual", SameAs(op::kLessEqual)},
      {"Log", SameAs(op::kLog)},
      {"MatMul",
       {2, 2, MatMul, "matmul",
        "Of floats. A symbolic batch of right-hand matrices is a much slower `reduce`"}},
      {"Max", Repeated(op::kMax)},
      {"Min", Repeated(op::kMin)},
      {"Mish", SameAs(op::kMish)},
      {"Mod", {2, 2, Mod, "mod", "Of integers, without `fmod`"}},
      {"Mul", SameAs(op::kMul)},
      {"Neg", SameAs(op::kNeg)},
      {"Not", {1, 1, [](Import& node) { return Not(node, node.inputs[0]); }, "equal"}},
      {"Or", SameAs(op::kMax)},
      {"PRelu", SameAs(op::kPrelu)},
      {"Pow",
       {2, 2, Pow, "mul, sqrt, div", "Of floats, to a constant power of ±0.5, ±1, ±2 or ±3"}},
      {"QuantizeLinear",
       {2, 3, Quantize, "quantize", "To int8 or uint8, for each tensor or each channel"}},
      {"Reciprocal",
       {1, 1,
        [](Import& node) {
          return node.Add(op::kDiv, {node.Scalar(1), node.inputs[0]}, {}, node.dtype());
        },
        "div"}},
      {"Relu", SameAs(op::kRelu)},
      {"Round", SameAs(op::kRound)},
      {"Sigmoid", SameAs(op::kSigmoid)},
      {"Softplus", SameAs(op::kSoftplus)},
      {"Sqrt", SameAs(op::kSqrt)},
      {"Sub", SameAs(op::kSub)},
      {"Sum", Repeated(op::kAdd)},
      {"Tanh", SameAs(op::kTanh)},
      {"Where", SameAs(op::kWhere)},
      {"Xor", {2, 2, Xor, "equal"}},
  };
}

}  // namespace detfuse
