#include "frontend/onnx/extents.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "ops/interpreter.h"
#include "ops/ops.h"
#include "ops/samplers.h"
#include "passes/analysis/translator.h"

namespace detfuse {
namespace {

using enum FormulaKind;

constexpr int64_t kMaxKnownElements = 4096, kMaxTerms = 64;
constexpr int64_t kMaxSumTerms = 1024;  // A detector may add up a count for each class.

bool IsWhole(float number) { return std::abs(number) <= 0x1p24f && number == std::floor(number); }

bool IsSmall(const Shape& shape, int64_t limit) {
  return IsConstant(shape) && Product(shape).Evaluate({}) <= limit;
}

// A view moves positions in a table just as it would move the elements.
StatusOr<Shape> MoveElements(const Node& node, const std::vector<Shape>& operands) {
  Shape table;
  std::vector<Tensor> positions;
  for (size_t i = 0; i < operands.size(); ++i) {
    Ints own(operands[i].size());
    std::iota(own.begin(), own.end(), table.size());
    positions.push_back(Tensor::Integers(own, Evaluate(node.operands[i]->type.shape, {})));
    table.insert(table.end(), operands[i].begin(), operands[i].end());
  }
  Node on_positions = node;
  on_positions.type.dtype = DType::kI64;
  ASSIGN_OR_RETURN(const Tensor moved, EvaluateOn(on_positions, positions));
  ASSIGN_OR_RETURN(const Ints order, ToVector<int64_t>(moved));
  return ListOf(order, [&](int64_t position) { return table[position]; });
}

// The operands of each element of a pointwise node.
std::vector<Shape> ByElement(const Node& node, const std::vector<Shape>& operands) {
  std::vector<Shape> all;
  ForEachIndex(Evaluate(node.type.shape, {}), [&](const Ints& index) {
    Shape& elements = all.emplace_back();
    for (size_t i = 0; i < operands.size(); ++i) {
      int64_t position = 0;
      auto at = index.begin() + FirstAxis(node, i);
      for (const int64_t extent : Evaluate(node.operands[i]->type.shape, {}))
        position = position * extent + *at++ % extent;
      elements.push_back(operands[i][position]);
    }
  });
  return all;
}

// On the bits of floats.
std::optional<Dim> ComputeInFloats(const Formula& formula, const Shape& operands) {
  using enum dim::Function;
  static const std::map<FormulaKind, dim::Function> kFunctions = {{kAdd, kF32Add},
                                                                  {kSub, kF32Sub},
                                                                  {kMul, kF32Mul},
                                                                  {kDiv, kF32Div},
                                                                  {FormulaKind::kMin, kF32Min},
                                                                  {FormulaKind::kMax, kF32Max}};
  if (formula.kind == kOperand) return operands[formula.operand];
  if (formula.kind == kNumber) return dim::BitsOf(formula.number);
  if (!kFunctions.contains(formula.kind)) return std::nullopt;
  const auto a = ComputeInFloats(formula.arguments[0], operands),
             b = ComputeInFloats(formula.arguments[1], operands);
  if (!a || !b || a->Complexity() + b->Complexity() > kMaxTerms) return std::nullopt;
  return InFloats(kFunctions.at(formula.kind), {*a, *b});
}

// The integer that a `floor`, `ceil`, `round` or `cast` makes of the bits of a float.
Dim Rounded(const Node& node, const Dim& bits) {
  using enum dim::Function;
  if (const Dim::Terms terms = bits.terms();
      !terms.empty() && terms[0].second[0].function == static_cast<int>(kF32))
    return terms[0].second[0].arguments[0];
  if (node.is(op::kRound)) return InFloats(kF32Round, {bits});
  Dim down = InFloats(kF32Floor, {bits}),
      up = InFloats(kF32Floor, {InFloats(kF32Mul, {bits, dim::BitsOf(-1)})}) * -1;
  if (node.is(op::kCeil)) return up;
  return node.is(op::kFloor) || bits.IsKnownNonNegative() ? down : Max(down, 0) + Min(up, 0);
}

}  // namespace

std::optional<Shape> KnownElements(const Node& node) {
  if (node.is(op::kExtents))
    return IsConstant(node.type.shape) &&
                   Product(node.type.shape) == std::ssize(node.get(attr::kValues))
               ? std::optional(node.get(attr::kValues))
               : std::nullopt;
  if (!node.is(OpKind::kConstant) || !IsSmall(node.type.shape, kMaxKnownElements))
    return std::nullopt;
  if (IsFloat(node.type.dtype)) {
    const StatusOr<Numbers> numbers = ToVector<float>(node.value);
    if (!numbers.ok() || !std::ranges::all_of(*numbers, IsWhole)) return std::nullopt;
  }
  const StatusOr<Ints> values = ToVector<int64_t>(node.value);
  return values.ok() ? std::optional(ToShape(*values)) : std::nullopt;
}

// A fraction lets shapes be proved equal, and gives the same as fp32 if the factor is within half a
// unit in the last place of it. With so small a numerator, that holds for extents up to 2^19.
Dim Scaled(const Dim& extent, float factor, bool divides) {
  constexpr int kMaxTerm = 1024, kMaxOddNumerator = 15;
  for (int under = 1; !extent.constant() && under <= kMaxTerm && factor <= kMaxTerm; ++under) {
    const double product = static_cast<double>(factor) * under, over = std::round(product);
    if (!(over >= 1) || std::abs(product - over) > over * 0x1p-25) continue;
    const auto numerator = static_cast<uint32_t>(divides ? under : over);
    if (numerator >> std::countr_zero(numerator) > kMaxOddNumerator) break;
    return extent * numerator / static_cast<int64_t>(divides ? over : under);
  }
  return Scale(extent, factor, divides);
}

void ExtentFolder::Learn(const Shape& shape) {
  for (const Dim& extent : shape) {
    if (extent.IsKnownNonNegative()) continue;
    const int64_t term = extent.constant_term();
    int64_t& margin = margins_.try_emplace(Cat(extent - term), term).first->second;
    margin = std::min(margin, term);
  }
}

bool ExtentFolder::IsNonNegative(const Dim& dim) const {
  if (dim.constant() || dim.IsKnownNonNegative()) return dim.IsKnownNonNegative();
  const auto margin = margins_.find(Cat(dim - dim.constant_term()));
  return margin != margins_.end() && dim.constant_term() >= margin->second;
}

Dim ExtentFolder::Least(const Dim& a, const Dim& b) const {
  return IsNonNegative(b - a) ? a : IsNonNegative(a - b) ? b : Min(a, b);
}

Dim ExtentFolder::Greatest(const Dim& a, const Dim& b) const {
  return IsNonNegative(b - a) ? b : IsNonNegative(a - b) ? a : Max(a, b);
}

Dim ExtentFolder::Less(const Dim& a, const Dim& b) const {
  return IsNonNegative(b - a - 1) ? 1 : Least(Greatest(b - a, 0), 1);
}

StatusOr<Node*> ExtentFolder::Make(const Shape& values, const Shape& shape, DType dtype) {
  if (!IsConstant(values))
    return builder_.Add(Op(op::kExtents), {}, {{attr::kValues, values}, {attr::kShape, shape}},
                        dtype);
  ASSIGN_OR_RETURN(const Tensor value,
                   Convert(Tensor::Integers(Evaluate(values, {}), Evaluate(shape, {})), dtype));
  return builder_.Constant(value);
}

std::optional<Dim> ExtentFolder::Compute(const Formula& formula, const Shape& operands,
                                         bool in_float) {
  if (formula.kind == kOperand) return operands[formula.operand];
  if (formula.kind == kNumber)
    return IsWhole(formula.number) ? std::optional<Dim>(CastElement<int64_t>(formula.number))
                                   : std::nullopt;
  Shape x;
  for (const Formula& argument : formula.arguments) {
    const std::optional<Dim> value = Compute(argument, operands, in_float);
    if (!value || value->Complexity() > kMaxSumTerms) return std::nullopt;
    x.push_back(*value);
  }
  if (x.size() > 1 && x[0].Complexity() * x[1].Complexity() > kMaxTerms * kMaxTerms)
    return std::nullopt;
  const bool divides = !in_float && x.back() != 0 && IsNonNegative(x.back());
  switch (formula.kind) {
    case kAdd:
      return x[0] + x[1];
    case kSub:
      return x[0] - x[1];
    case kMul:
      if (IsNonNegative(x[0]) && IsNonNegative(x[1])) Learn({x[0] * x[1]});
      return x[0] * x[1];
    case kDiv:
      if (!divides) return std::nullopt;
      return Quotient(Greatest(x[0], 0), x[1]) - Quotient(Greatest(x[0] * -1, 0), x[1]);
    case kMod:
      if (!divides) return std::nullopt;
      Learn({x[0] - Quotient(x[0], x[1]) * x[1]});
      return x[0] - Quotient(x[0], x[1]) * x[1];
    case kMin:
      return Least(x[0], x[1]);
    case kMax:
      return Greatest(x[0], x[1]);
    case kFloor:
    case kRound:
      return x[0];
    case kEqual:
      return Dim(1) - Less(x[0], x[1]) - Less(x[1], x[0]);
    case kLess:
      return Less(x[0], x[1]);
    case kSelect:
      return x[0] == 1 ? x[1] : x[0] * x[1] + (Dim(1) - x[0]) * x[2];
    default:
      return std::nullopt;
  }
}

std::optional<Shape> ExtentFolder::FoldPointwise(const Node& node,
                                                 const std::vector<Shape>& operands) {
  const DType type = node.type.dtype;
  const bool tests = node.is(op::kCast) && type == DType::kBool;
  if (SizeOf(type) < 4 && type != DType::kBool) return std::nullopt;  // It would wrap or round.
  Shape values;
  for (const Shape& elements : ByElement(node, operands)) {
    const std::optional<Dim> value = Compute(*node.op->formula, elements, ComputesInFloat(node));
    if (!value) return std::nullopt;
    values.push_back(tests ? Less(*value, 0) + Less(0, *value) : *value);
  }
  return values;
}

// A size that is scaled as a float, and then rounded.
std::optional<Shape> ExtentFolder::FoldRounding(const Node& node) {
  const bool truncates =
      node.is(op::kCast) && !IsFloat(node.type.dtype) && SizeOf(node.type.dtype) >= 4;
  if (!truncates && !node.is(op::kFloor) && !node.is(op::kCeil)) return std::nullopt;
  const Node& scaling = node.data();
  if ((!scaling.is(op::kMul) && !scaling.is(op::kDiv)) || scaling.type.dtype != DType::kF32)
    return std::nullopt;
  const bool swapped = scaling.is(op::kMul) && scaling.operands[1]->is(op::kExtents);
  const Node &sizes = *scaling.operands[swapped], &factors = *scaling.operands[!swapped];
  if (!sizes.is(op::kExtents) || sizes.type.shape != node.type.shape ||
      !factors.is(OpKind::kConstant) ||
      (factors.value.size() != 1 && factors.type.shape != node.type.shape)) {
    return std::nullopt;
  }
  std::optional<Shape> values = KnownElements(sizes);
  const StatusOr<Numbers> numbers = ToVector<float>(factors.value);
  for (size_t i = 0; values && i < values->size(); ++i) {
    Dim& value = (*values)[i];
    const float factor = numbers.ok() ? (*numbers)[i % numbers->size()] : 0;
    if (!std::isnormal(factor) || factor < 0 || !IsNonNegative(value)) return std::nullopt;
    const int sign = node.is(op::kCeil) ? -1 : 1;
    value = Scaled(value * sign, factor, scaling.is(op::kDiv)) * sign;
  }
  if (values) Learn(*values);
  return values;
}

std::optional<Shape> ExtentFolder::Floats(const Node& node) const {
  if (node.type.dtype != DType::kF32 || !IsSmall(node.type.shape, kMaxListedExtents))
    return std::nullopt;
  if (floats_.contains(&node)) return floats_.at(&node);
  if (node.is(OpKind::kConstant)) {
    const StatusOr<Numbers> numbers = ToVector<float>(node.value);
    if (!numbers.ok()) return std::nullopt;
    return ListOf(*numbers, [](float number) { return Dim(dim::BitsOf(number)); });
  }
  std::optional<Shape> values = KnownElements(node);
  for (size_t i = 0; values && i < values->size(); ++i)
    (*values)[i] = InFloats(dim::Function::kF32, {(*values)[i]});
  return values;
}

// A symbol that the graph defines as `extent`, unless that holds what only a run can tell. Every
// later shape would otherwise repeat it.
Dim ExtentFolder::Name(const Dim& extent) {
  Graph& graph = builder_.graph();
  std::set<std::string> unknown = SymbolsOf({extent});
  if (unknown.empty()) return extent;
  for (const Port& port : graph.InputPorts()) {
    for (const std::string& symbol : SymbolsOf(port.type.shape)) unknown.erase(symbol);
  }
  for (const auto& [symbol, value] : graph.definitions) {
    if (value == extent) return Dim::Symbol(symbol);
    unknown.erase(symbol);
  }
  if (!unknown.empty()) return extent;
  graph.definitions.push_back(
      {FreshSymbol(Cat("size", graph.definitions.size()), symbols_), extent});
  return Dim::Symbol(graph.definitions.back().symbol);
}

// Follows fp32 arithmetic on sizes, as when an image is scaled to fit. It gives the node's values
// once they are cast to integers. Until then the nodes stay, since a float may be infinite or NaN.
std::optional<Shape> ExtentFolder::FoldFloats(const Node& node) {
  std::vector<Shape> operands;
  for (const Node* operand : node.operands) {
    std::optional<Shape> elements = Floats(*operand);
    if (!elements) return std::nullopt;
    operands.push_back(*std::move(elements));
  }
  const DType type = node.type.dtype;
  if (SizeOf(type) < 4) return std::nullopt;
  const auto rounded = [&](const Dim& bits) {
    const Dim whole = Rounded(node, bits);
    return bits.IsKnownNonNegative() && !whole.symbol() ? Name(whole) : whole;
  };
  if (node.is(op::kCast) && !IsFloat(type)) return ListOf(operands[0], rounded);
  Shape values;
  if (node.is(op::kFloor, op::kCeil, op::kRound)) {
    values = ListOf(operands[0], [&](const Dim& bits) {
      return InFloats(dim::Function::kF32, {rounded(bits)});
    });
  } else if (node.is(OpKind::kView)) {
    values = MoveElements(node, operands).value_or(Shape());
  } else {
    for (const Shape& elements : ByElement(node, operands)) {
      const std::optional<Dim> value = ComputeInFloats(*node.op->formula, elements);
      if (!value) return std::nullopt;
      values.push_back(*value);
    }
  }
  if (!values.empty()) floats_[&node] = values;
  return std::nullopt;
}

StatusOr<Node*> ExtentFolder::Fold(Node* node) {
  const Type& type = node->type;
  if (!IsSmall(type.shape, kMaxListedExtents) || node->operands.empty()) return node;
  if (IsConstantExpression(*node)) {
    ASSIGN_OR_RETURN(const Tensor value, EvaluateOn(*node, ListOf(node->operands, &Node::value)));
    return builder_.Constant(value);
  }
  if ((!node->is(OpKind::kView) && !node->is(OpKind::kPointwise)) ||
      !AttributeSymbols(*node).empty())
    return node;
  std::optional<Shape> values = FoldRounding(*node);
  std::vector<Shape> operands;
  for (const Node* operand : node->operands) {
    if (std::optional<Shape> elements = KnownElements(*operand))
      operands.push_back(*std::move(elements));
  }
  if (!values && operands.size() == node->operands.size()) {
    ASSIGN_OR_RETURN(values, node->is(OpKind::kView)
                                 ? StatusOr<std::optional<Shape>>(MoveElements(*node, operands))
                                 : FoldPointwise(*node, operands));
  }
  if (!values) values = FoldFloats(*node);
  return values ? Make(*values, type.shape, type.dtype) : node;
}

}  // namespace detfuse
