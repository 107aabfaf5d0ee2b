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
  const auto value_of = [&](const Node* operand) { return ValueOf(*operand, depth + 1); };
  ASSIGN_OR_RETURN(std::vector<Tensor> operands, TryListOf(node.operands, value_of));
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

constexpr Named<Arithmetic> kOperators[] = {
    {[](double x, double) { return std::abs(x); }, "Abs"},
    {[](double x, double y) { return x + y; }, "Add"},
    {[](double x, double) { return std::ceil(x); }, "Ceil"},
    {[](double x, double y) { return x / y; }, "Div"},
    {[](double x, double) { return std::exp(x); }, "Exp"},
    {[](double x, double) { return std::floor(x); }, "Floor"},
    {[](double x, double) { return std::log(x); }, "Log"},
    {[](double x, double y) { return x > y || std::isnan(x) ? x : y; }, "Max"},
    {[](double x, double y) { return x < y || std::isnan(x) ? x : y; }, "Min"},
    {[](double x, double y) { return x * y; }, "Mul"},
    {[](double x, double) { return -x; }, "Neg"},
    {[](double x, double y) { return std::pow(x, y); }, "Pow"},
    {[](double x, double) { return 1 / x; }, "Reciprocal"},
    {[](double x, double) { return std::nearbyint(x); }, "Round"},
    {[](double x, double) { return std::sqrt(x); }, "Sqrt"},
    {[](double x, double y) { return x - y; }, "Sub"},
};

}  // namespace

Status Doubles::Refusal() {
  return InvalidArgumentError(
      "element type DOUBLE (float64) is supported only in constants, and in plain "
      "arithmetic on them, that are then cast to another type");
}

StatusOr<Node*> Doubles::Hold(StatusOr<Tensor> bits) {
  RETURN_IF_ERROR(bits.status());
  Node* constant = builder_.Constant(*std::move(bits));
  held_.insert(constant);
  return constant;
}

StatusOr<Tensor> Doubles::BitsOf(const Node& constant) const {
  ASSIGN_OR_RETURN(Tensor value, ValueOf(constant));
  if (Holds(&constant)) return value;
  return IsFloat(value.dtype) ? Transform<float, int64_t>(value, Bits)
                              : Transform<int64_t, int64_t>(value, Bits);
}

StatusOr<Node*> Doubles::Adopt(const Node& bits) { return Hold(ValueOf(bits)); }

StatusOr<Node*> Doubles::From(const Node& constant) { return Hold(BitsOf(constant)); }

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
  const std::optional<Arithmetic> arithmetic = FromName(kOperators, op);
  if (!arithmetic || inputs.size() > 2) return Refusal();
  ASSIGN_OR_RETURN(Tensor x, BitsOf(*inputs.front()));
  ASSIGN_OR_RETURN(Tensor y, BitsOf(*inputs.back()));
  Decision valid = Decision::Yes();
  const Shape shape = BroadcastShapes({ToShape(x.shape), ToShape(y.shape)}, valid);
  RETURN_IF_ERROR(valid.status());
  ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(DType::kI64, Evaluate(shape, {})));
  for (Tensor* operand : {&x, &y}) *operand = Broadcast(*operand, result.shape);
  ForEachIndex(result.shape, [&](const Ints& i) {
    result.at<int64_t>(i) = Bits((*arithmetic)(Real(x.at<int64_t>(i)), Real(y.at<int64_t>(i))));
  });
  return Hold(std::move(result));
}

}  // namespace detfuse
