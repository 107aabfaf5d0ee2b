#include "frontend/onnx/doubles.h"

#include <bit>
#include <cmath>

#include "ops/interpreter.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

// Only short lists are folded as they are built.
StatusOr<Tensor> ValueOf(const Node& node, int depth = 0) {
  constexpr int kMaxDepth = 8;
  if (node.is(OpKind::kConstant)) return node.value;
  if (depth == kMaxDepth || node.operands.empty() || !AttributeSymbols(node).empty() ||
      !(node.elementwise() || node.is(OpKind::kView)))
    return Doubles::Refusal();
  std::vector<Tensor> operands;
  for (const Node* operand : node.operands) {
    ASSIGN_OR_RETURN(operands.emplace_back(), ValueOf(*operand, depth + 1));
  }
  return EvaluateOn(node, std::move(operands));
}

// A tensor of `To`, with `function` of each element of a tensor of `From`.
template <class From, class To>
StatusOr<Tensor> Transform(const Tensor& tensor, const auto& function) {
  const auto stored = []<class T>(T) { return sizeof(T) == 8 ? DType::kI64 : DType::kF32; };
  ASSIGN_OR_RETURN(const Tensor from, Convert(tensor, stored(From())));
  ASSIGN_OR_RETURN(Tensor to, Tensor::Allocate(stored(To()), from.shape));
  std::transform(from.as<From>(), from.as<From>() + from.size(), to.as<To>(), function);
  return to;
}

int64_t Bits(double x) { return std::bit_cast<int64_t>(x); }
double Real(int64_t bits) { return std::bit_cast<double>(bits); }

// Those of one operand ignore the second.
using Arithmetic = double (*)(double, double);

const std::map<std::string, Arithmetic>& Operators() {
  static const std::map<std::string, Arithmetic> operators = {
      {"Abs", [](double x, double) { return std::abs(x); }},
      {"Add", [](double x, double y) { return x + y; }},
      {"Ceil", [](double x, double) { return std::ceil(x); }},
      {"Div", [](double x, double y) { return x / y; }},
      {"Exp", [](double x, double) { return std::exp(x); }},
      {"Floor", [](double x, double) { return std::floor(x); }},
      {"Log", [](double x, double) { return std::log(x); }},
      {"Max", [](double x, double y) { return x > y || std::isnan(x) ? x : y; }},
      {"Min", [](double x, double y) { return x < y || std::isnan(x) ? x : y; }},
      {"Mul", [](double x, double y) { return x * y; }},
      {"Neg", [](double x, double) { return -x; }},
      {"Pow", [](double x, double y) { return std::pow(x, y); }},
      {"Reciprocal", [](double x, double) { return 1 / x; }},
      {"Round", [](double x, double) { return std::nearbyint(x); }},
      {"Sqrt", [](double x, double) { return std::sqrt(x); }},
      {"Sub", [](double x, double y) { return x - y; }},
  };
  return operators;
}

}  // namespace

Status Doubles::Refusal() {
  return InvalidArgumentError(
      "element type DOUBLE (float64) is supported only in constants, and in plain "
      "arithmetic on them, that are then cast to another type");
}

Node* Doubles::Hold(Tensor bits) {
  Node* constant = builder_.Constant(std::move(bits));
  held_.insert(constant);
  return constant;
}

StatusOr<Tensor> Doubles::BitsOf(const Node& constant) const {
  ASSIGN_OR_RETURN(Tensor value, ValueOf(constant));
  if (Holds(&constant)) return value;
  return IsFloat(value.dtype) ? Transform<float, int64_t>(value, Bits)
                              : Transform<int64_t, int64_t>(value, Bits);
}

StatusOr<Node*> Doubles::Adopt(const Node& bits) {
  ASSIGN_OR_RETURN(Tensor value, ValueOf(bits));
  return Hold(std::move(value));
}

StatusOr<Node*> Doubles::From(const Node& constant) {
  ASSIGN_OR_RETURN(Tensor bits, BitsOf(constant));
  return Hold(std::move(bits));
}

StatusOr<Node*> Doubles::To(const Node& held, DType type) {
  const auto rounded = [](int64_t bits) { return static_cast<float>(Real(bits)); };
  const auto whole = [type](int64_t bits) -> int64_t {
    const double x = Real(bits);
    if (type == DType::kBool) return x != 0;
    return std::abs(x) < 0x1p63 ? static_cast<int64_t>(x) : INT64_MIN;
  };
  ASSIGN_OR_RETURN(Tensor value, (IsFloat(type) ? Transform<int64_t, float>(held.value, rounded)
                                                : Transform<int64_t, int64_t>(held.value, whole)));
  ASSIGN_OR_RETURN(value, Convert(value, type));
  return builder_.Constant(std::move(value));
}

StatusOr<Node*> Doubles::Compute(const std::string& op, const std::vector<Node*>& inputs) {
  const auto arithmetic = Operators().find(op);
  if (arithmetic == Operators().end() || inputs.size() > 2) return Refusal();
  std::vector<Tensor> operands;
  for (const Node* input : {inputs.front(), inputs.back()}) {
    ASSIGN_OR_RETURN(operands.emplace_back(), BitsOf(*input));
  }
  Requirements none;
  ASSIGN_OR_RETURN(const Shape shape,
                   BroadcastShapes({inputs.front()->type.shape, inputs.back()->type.shape}, none));
  ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(DType::kI64, Evaluate(shape, {})));
  int64_t* out = result.as<int64_t>();
  ForEachIndex(result.shape, [&](const Ints& index) {
    const auto element = [&](const Tensor& x) {
      int64_t offset = 0;
      for (int axis = 0; axis < x.rank(); ++axis)
        offset += index.end()[axis - x.rank()] % x.shape[axis] * x.strides[axis];
      return Real(x.as<int64_t>()[offset]);
    };
    *out++ = Bits(arithmetic->second(element(operands[0]), element(operands[1])));
  });
  return Hold(std::move(result));
}

}  // namespace detfuse
