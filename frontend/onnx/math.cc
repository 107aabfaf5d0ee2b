// Pointwise operators and matrix products.
#include <algorithm>
#include <cmath>
#include <limits>

#include "frontend/onnx/node.h"
#include "ops/term.h"

namespace detfuse {
namespace {

constexpr OpId kFmod("fmod"), kPow("pow");

StatusOr<Node*> BatchNorm(Import& node) {
  // Before opset 14, only the outputs for the statistics say so.
  const auto& outputs = node.proto.output;
  if (node.Int("training_mode", 0) != 0 ||
      std::count(outputs.begin() + 1, outputs.end(), "") != std::ssize(outputs) - 1)
    return InvalidArgumentError("it is in training mode; export after eval()");
  node.Float("momentum", 0);
  std::vector<Node*> operands = node.inputs;
  operands.push_back(node.Scalar(node.Float("epsilon", 1e-5f)));
  if (node.Int("spatial", 1) != 0 || node.rank() < 2) return node.Add(op::kBatchNorm, operands);
  // Each element of an image is then a channel.
  const Dim channels = Product({node.shape().begin() + 1, node.shape().end()});
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    ASSIGN_OR_RETURN(
        operands[i],
        node.Reshape(operands[i], i == 0 ? Shape{node.shape()[0], channels} : Shape{channels}));
  }
  ASSIGN_OR_RETURN(Node * flat, node.Add(op::kBatchNorm, operands));
  return node.Reshape(flat, node.shape());
}

// An operator of the first years, which old YOLO files start with.
StatusOr<Node*> ImageScaler(Import& node) {
  const Import::Proto* bias = node.Read("bias", Import::Proto::FLOATS);
  if (bias == nullptr) return InvalidArgumentError("it has no bias");
  ASSIGN_OR_RETURN(Node * shifts, node.state.Constant({.data_type = onnx::TensorProto::FLOAT,
                                                       .dims = {std::ssize(bias->floats)},
                                                       .float_data = bias->floats}));
  ASSIGN_OR_RETURN(
      Node * scaled,
      node.Add(op::kMul, {node.inputs[0], node.Scalar(node.Float("scale", 1))}, {}, DType::kF32));
  return node.Add(op::kBiasAdd, {scaled, shifts}, {}, node.dtype());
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
  const bool truncates = node.Int("fmod", 0) != 0;
  Node *x = node.inputs[0], *y = node.inputs[1];
  if (truncates == IsFloat(node.dtype())) return node.Add(truncates ? kFmod : op::kMod, {x, y});
  if (truncates) {
    ASSIGN_OR_RETURN(Node * quotient, node.Add(op::kDiv, {x, y}));
    ASSIGN_OR_RETURN(Node * multiple, node.Add(op::kMul, {quotient, y}));
    return node.Add(op::kSub, {x, multiple});
  }
  const Term divisor(node.state.builder, y), sign = Term::Of(OpId("sign"), {divisor});
  const Term rest = Term::Of(kFmod, {{node.state.builder, x}, divisor});
  const Term opposed = Term::Of(op::kLess, {rest * sign, 0}), moved = rest + divisor;
  const Term own = Term::Of(op::kAbs, {rest}) * sign;  // Even a zero takes the divisor's sign.
  return Term::Of(op::kWhere, {opposed, moved, own}).RoundedTo(node.dtype());
}

StatusOr<Node*> Not(const Import& node, Node* x) {
  return node.Add(op::kEqual, {x, node.state.builder.Constant(Tensor::Integers({0}, {}))});
}

StatusOr<Node*> IsNan(Import& node) {
  ASSIGN_OR_RETURN(Node * number, node.Add(op::kEqual, {node.inputs[0], node.inputs[0]}));
  return Not(node, number);
}

StatusOr<Node*> IsInf(Import& node) {
  const bool low = node.Int("detect_negative", 1) != 0, high = node.Int("detect_positive", 1) != 0;
  ASSIGN_OR_RETURN(Node * x, low && high ? node.Add(op::kAbs, node.inputs) : node.inputs[0]);
  return node.Add(op::kEqual, {x, node.Scalar(high ? INFINITY : low ? -INFINITY : NAN)});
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

// By squaring.
StatusOr<Node*> WholePower(const Import& node) {
  constexpr int kMaxPower = 64;
  const Shape powers = KnownElements(*node.inputs[1]).value_or(Shape());
  const int64_t power = powers.size() == 1 ? powers[0].constant().value_or(-1) : -1;
  if (power < 0 || power > kMaxPower || node.rank(1) > node.rank())
    return InvalidArgumentError("a power of integers must be one constant from 0 to ", kMaxPower);
  ASSIGN_OR_RETURN(Node * result, node.state.extents.Make({1}, {}, node.dtype()));
  ASSIGN_OR_RETURN(result, node.Expand(result, node.shape()));
  for (int bit = std::bit_width<uint64_t>(power) - 1; bit >= 0; --bit) {
    ASSIGN_OR_RETURN(result, node.Add(op::kMul, {result, result}));
    if ((power >> bit) % 2 == 0) continue;
    ASSIGN_OR_RETURN(result, node.Add(op::kMul, {result, node.inputs[0]}));
  }
  return result;
}

// The usual powers are cheaper as products and roots.
StatusOr<Node*> Pow(Import& node) {
  if (!IsFloat(node.dtype())) return WholePower(node);
  const Numbers powers = node.Floats(1).value_or(Numbers());
  const float power = powers.size() == 1 && node.rank(1) <= node.rank() ? std::abs(powers[0]) : 0;
  Node *x = node.inputs[0], *result = x;
  if (power != 0.5f && power != 1 && power != 2 && power != 3) {
    ASSIGN_OR_RETURN(Node * exponent, InType(node, node.inputs[1], DType::kF32));
    return node.Add(kPow, {x, exponent});
  }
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

// A vector is a row on the left and a column on the right, and its axis leaves the result.
StatusOr<Node*> Multiply(const Import& node, Node* a, Node* b, DType type) {
  const bool row = a->type.rank() == 1, column = b->type.rank() == 1;
  ASSIGN_OR_RETURN(a, row ? node.Reshape(a, {1, a->type.shape[0]}) : a);
  ASSIGN_OR_RETURN(b, column ? node.Reshape(b, {b->type.shape[0], 1}) : b);
  ASSIGN_OR_RETURN(Node * product, node.Add(op::kMatMul, {a, b}, {}, type));
  Shape shape = product->type.shape;
  if (row) shape.erase(shape.end() - 2);
  if (column) shape.pop_back();
  return row || column ? node.Reshape(product, shape) : product;
}

// From opset 29 the left operand may have any rank.
StatusOr<Node*> Gemm(Import& node) {
  const int rank = node.opset < 29 ? 2 : std::max(node.rank(), 1);
  std::vector<Node*> factors;
  for (const auto& [flag, axes] : {std::pair("transA", rank), {"transB", 2}}) {
    Node* matrix = node.inputs[factors.size()];
    RETURN_IF_ERROR(CheckFloat(*matrix, "matrices", axes));
    Ints order = AllAxes(axes);
    if (node.Int(flag, 0) != 0 && axes > 1) std::swap(order[axes - 2], order[axes - 1]);
    ASSIGN_OR_RETURN(factors.emplace_back(),
                     order != AllAxes(axes) ? node.Transpose(matrix, order) : matrix);
  }
  const auto scaled = [&](Node* x, float factor, bool last) {
    return factor == 1 ? x
                       : node.Add(op::kMul, {x, node.Scalar(factor)}, {}, node.TypeOfStep(last));
  };
  const float alpha = node.Float("alpha", 1), beta = node.Float("beta", 1);
  const bool adds = node.Optional(2) && beta != 0;
  ASSIGN_OR_RETURN(Node * product,
                   Multiply(node, factors[0], factors[1], node.TypeOfStep(alpha == 1 && !adds)));
  ASSIGN_OR_RETURN(product, scaled(product, alpha, !adds));
  if (!adds) return product;
  ASSIGN_OR_RETURN(Node * bias, scaled(node.inputs[2], beta, false));
  const bool by_column = rank == 2 && bias->type.shape == Shape{product->type.shape[1]};
  return node.Add(by_column ? op::kBiasAdd : op::kAdd, {product, bias}, {}, node.dtype());
}

StatusOr<Node*> MatMul(Import& node) {
  return Multiply(node, node.inputs[0], node.inputs[1], node.dtype());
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

// An operator on floats that takes a few steps, each in fp32.
OnnxRule InSteps(std::string becomes, Term (*steps)(Import&, const Term&)) {
  const auto build = [steps](Import& node) {
    return steps(node, {node.state.builder, node.inputs[0]}).RoundedTo(node.dtype());
  };
  return {1, 1, build, std::move(becomes)};
}

Term Selu(Import& node, const Term& x) {
  return Term::Of(op::kElu, {x, node.Float("alpha", 1.67326319f)}) *
         node.Float("gamma", 1.05070102f);
}

Term Softsign(Import&, const Term& x) { return x / (Term::Of(op::kAbs, {x}) + 1); }

Term Swish(Import& node, const Term& x) {
  const float alpha = node.Float("alpha", 1);
  return x * Term::Of(op::kSigmoid, {alpha == 1 ? x : x * alpha});
}

StatusOr<Node*> Mean(Import& node) {
  Term sum(node.state.builder, node.inputs[0]);
  for (size_t i = 1; i < node.inputs.size(); ++i)
    sum = sum + Term(node.state.builder, node.inputs[i]);
  return (sum / static_cast<double>(node.inputs.size())).RoundedTo(node.dtype());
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
      {"Cos", SameAs(OpId("cos"))},
      {"DequantizeLinear", {2, 3, Dequantize, "dequantize", "Per-tensor or per-channel scales"}},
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
      {"ImageScaler", {1, 1, ImageScaler, "mul, bias_add"}},
      {"IsInf", {1, 1, IsInf, "equal"}},
      {"IsNaN", {1, 1, IsNan, "equal"}},
      {"LeakyRelu", SameAs(op::kPrelu, {{"alpha", 0.01f}})},
      {"Less", SameAs(op::kLess)},
      {"LessOrEqual", SameAs(op::kLessEqual)},
      {"Log", SameAs(op::kLog)},
      {"MatMul", {2, 2, MatMul, "matmul", "Of floats"}},
      {"Max", Repeated(op::kMax)},
      {"Mean", {1, kAnyInputs, Mean, "add, div"}},
      {"Min", Repeated(op::kMin)},
      {"Mish", SameAs(op::kMish)},
      {"Mod", {2, 2, Mod, "mod, fmod"}},
      {"Mul", SameAs(op::kMul)},
      {"Neg", SameAs(op::kNeg)},
      {"Not", {1, 1, [](Import& node) { return Not(node, node.inputs[0]); }, "equal"}},
      {"Or", SameAs(op::kMax)},
      {"PRelu", SameAs(op::kPrelu)},
      {"Pow",
       {2, 2, Pow, "pow, mul, sqrt, div", "An integer base needs a single constant exponent"}},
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
      {"Selu", InSteps("elu, mul", Selu)},
      {"Sigmoid", SameAs(op::kSigmoid)},
      {"Sign", SameAs(OpId("sign"))},
      {"Sin", SameAs(OpId("sin"))},
      {"Softplus", SameAs(op::kSoftplus)},
      {"Softsign", InSteps("abs, div", Softsign)},
      {"Sqrt", SameAs(op::kSqrt)},
      {"Sub", SameAs(op::kSub)},
      {"Sum", Repeated(op::kAdd)},
      {"Swish", InSteps("sigmoid, mul", Swish)},
      {"Tanh", SameAs(op::kTanh)},
      {"Where", SameAs(op::kWhere)},
      {"Xor", {2, 2, Xor, "equal"}},
  };
}

}  // namespace detfuse
