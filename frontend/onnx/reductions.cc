// Reductions, Softmax and the norms.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "frontend/onnx/cut.h"
#include "frontend/onnx/node.h"
#include "ops/indexing.h"
#include "ops/selection.h"
#include "ops/term.h"

namespace detfuse {
namespace {

using enum ReduceMode;
using Mode = std::optional<ReduceMode>;  // None for a product, which only sizes may have.

// A table of sizes, or a mask whose rows are being counted, is reduced at import.
std::optional<Shape> ReduceKnown(const Import& node, Mode mode, const Ints& axes) {
  const Node& x = *node.inputs[0];
  const Shape kept = Reduced(x.type.shape, axes, true);
  if (mode == kSum && x.is(op::kCast) && !IsFloat(x.type.dtype) && Product(kept) == 1) {
    if (const std::optional<Dim> count = node.state.selections.Count(x.data()))
      return Shape{*count};
  }
  const bool rounds = IsFloat(x.type.dtype) && mode != kMax && mode != kMin;
  const std::optional<Shape> values = rounds ? std::nullopt : KnownElements(x);
  if (!values || values->empty() || mode == kMean) return std::nullopt;
  Ints strides = StridesOf(Evaluate(kept, {}));
  for (const int64_t axis : axes) strides[axis] = 0;
  Shape results;
  auto next = values->begin();
  bool simple = true;
  ForEachIndex(Evaluate(x.type.shape, {}), [&](const Ints& index) {
    constexpr int kMaxTerms = 256;
    const Dim& value = *next++;
    const int64_t row = OffsetOf(index, strides);
    if (row == std::ssize(results)) return results.push_back(value);
    Dim& result = results[row];
    simple &= result.Complexity() <= kMaxTerms;
    if (!simple) return;
    result = mode == kSum   ? result + value
             : !mode        ? result * value
             : mode == kMax ? Max(result, value)
                            : Min(result, value);
  });
  return simple ? std::optional(results) : std::nullopt;
}

// Along one axis. It first appends what an empty row gives, so that no row is empty.
StatusOr<Node*> ReduceIntegers(const Import& node, Node* x, int64_t axis, ReduceMode mode) {
  const int64_t none = VisitDType(node.dtype(), [&]<class T>(T) -> int64_t {
    if constexpr (std::is_integral_v<T>) {
      if (mode == kMax) return std::numeric_limits<T>::lowest();
      if (mode == kMin) return std::numeric_limits<T>::max();
    }
    return 0;
  });
  ASSIGN_OR_RETURN(Node * last, node.state.extents.Make({none}, {}, node.dtype()));
  ASSIGN_OR_RETURN(last, node.Expand(last, Reduced(x->type.shape, {axis}, true)));
  ASSIGN_OR_RETURN(x, node.Add(op::kConcat, {x, last}, {{attr::kAxis, axis}}));
  if (mode == kMax || mode == kMin) {
    ASSIGN_OR_RETURN(Node * at, node.Add(op::kArgMax, {x},
                                         {{attr::kAxis, axis}, {attr::kLargest, mode == kMax}}));
    return node.Add(op::kGather, {x, at}, {{attr::kAxis, axis}});
  }
  ASSIGN_OR_RETURN(x, node.Add(op::kCumSum, {x}, {{attr::kAxis, axis}}));
  return node.Slice(x, axis, x->type.shape[axis] - 1, 1);
}

// The axes in order, and the shape of the result.
StatusOr<std::pair<Ints, Shape>> ReadAxes(Import& node) {
  ASSIGN_OR_RETURN(Ints axes, node.ListOrInput("axes", 1));
  const bool keeps = node.Int("keepdims", 1) != 0,
             may_skip = node.Int("noop_with_empty_axes", 0) != 0;
  ASSIGN_OR_RETURN(
      axes, NormalAxes(axes.empty() && !may_skip ? AllAxes(node.rank()) : axes, node.rank()));
  std::ranges::sort(axes);
  return std::pair(axes, Reduced(node.shape(), axes, keeps));
}

StatusOr<Node*> Reduce(Import& node, Mode mode) {
  ASSIGN_OR_RETURN(const auto read, ReadAxes(node));
  const auto& [axes, shape] = read;
  Node* x = node.inputs[0];
  if (axes.empty()) return x;
  if (const std::optional<Shape> known = ReduceKnown(node, mode, axes))
    return node.state.extents.Make(*known, shape, node.dtype());
  if (!mode) return InvalidArgumentError("it is supported only on a list of sizes");
  if (IsFloat(node.dtype()) || mode == kMean) {
    ASSIGN_OR_RETURN(x,
                     node.Add(op::kReduce, {x}, {{attr::kAxes, axes}, {attr::kReduceMode, *mode}}));
    return node.Reshape(x, shape);
  }
  for (const int64_t axis : std::views::reverse(axes)) {
    ASSIGN_OR_RETURN(x, ReduceIntegers(node, x, axis, *mode));
  }
  return node.Reshape(x, shape);
}

// The first input, in fp32.
Term Widened(const Import& node) {
  const Term x(node.state.builder, node.inputs[0]);
  return node.inputs[0]->narrow() ? Term::Of(op::kCast, {x}) : x;
}

Term Over(const Ints& axes, ReduceMode mode, const Term& x) {
  if (axes.empty()) return Term::Of(op::kCopy, {x});
  return Term::Of(op::kReduce, {x}, {{attr::kAxes, axes}, {attr::kReduceMode, mode}});
}

Term L1(const Term& x, const Ints& axes) { return Over(axes, kSum, Term::Of(op::kAbs, {x})); }
Term SumSquare(const Term& x, const Ints& axes) { return Over(axes, kSum, x * x); }
Term L2(const Term& x, const Ints& axes) { return Term::Of(op::kSqrt, {SumSquare(x, axes)}); }
Term LogSum(const Term& x, const Ints& axes) { return Term::Of(op::kLog, {Over(axes, kSum, x)}); }
Term LogSumExp(const Term& x, const Ints& axes) {
  constexpr float kFinite = std::numeric_limits<float>::max();
  const Term largest = Term::Of(op::kClip, {Over(axes, kMax, x), -kFinite, kFinite});
  return LogSum(Term::Of(op::kExp, {x - largest}), axes) + largest;
}

OnnxRule SumRule(Term (*steps)(const Term&, const Ints&)) {
  const auto build = [steps](Import& node) -> StatusOr<Node*> {
    RETURN_IF_ERROR(CheckFloat(*node.inputs[0], "operand", node.rank()));
    ASSIGN_OR_RETURN(const auto read, ReadAxes(node));
    ASSIGN_OR_RETURN(Node * result, steps(Widened(node), read.first).RoundedTo(node.dtype()));
    return node.Reshape(result, read.second);
  };
  return {1, 2, build, "reduce", "Of floats, over constant axes"};
}

// A row of zeros stays so.
StatusOr<Node*> LpNorm(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(-1));
  const int64_t p = node.Int("p", 2);
  if (p != 1 && p != 2) return InvalidArgumentError("p is ", p, " but must be 1 or 2");
  const Term x = Widened(node), norm = (p == 1 ? L1 : L2)(x, {axis});
  const Term divisor = Term::Of(op::kWhere, {Term::Of(op::kEqual, {norm, 0}), INFINITY, norm});
  return (x / divisor).RoundedTo(node.dtype());
}

// The mean over neighbouring channels is a pool on a map whose rows are those.
StatusOr<Node*> LocalResponseNorm(Import& node) {
  RETURN_IF_ERROR(CheckFloat(*node.inputs[0], "operand", std::max(node.rank(), 2)));
  const int64_t size = std::max<int64_t>(node.Int("size", 0), 0);
  const Shape &shape = node.shape(),
              rows = {shape[0], 1, shape[1], Product({shape.begin() + 2, shape.end()})};
  const Term x = Widened(node), squares = Term::Of(op::kReshape, {x * x}, {{attr::kShape, rows}});
  const Term pooled = Term::Of(op::kAvgPool, {squares},
                               {{attr::kKernel, {size, 1}},
                                {attr::kPads, {(size - 1) / 2, 0, size / 2, 0}},
                                {attr::kCountPads, true}});
  const Term mean = Term::Of(op::kReshape, {pooled}, {{attr::kShape, shape}});
  const Term base = mean * node.Float("alpha", 1e-4f) + node.Float("bias", 1);
  return (x * Term::Of(OpId("pow"), {base, -node.Float("beta", 0.75f)})).RoundedTo(node.dtype());
}

StatusOr<Node*> GlobalPool(Import& node, ReduceMode mode) {
  Ints axes = AllAxes(node.rank());
  std::erase_if(axes, [](int64_t axis) { return axis < 2; });
  return node.Add(op::kReduce, node.inputs, {{attr::kAxes, axes}, {attr::kReduceMode, mode}});
}

// Before opset 13, every axis from `axis` on takes part.
StatusOr<Ints> SoftmaxAxes(Import& node) {
  ASSIGN_OR_RETURN(const int64_t first, node.Axis(node.opset < 13 ? 1 : -1));
  Ints axes = AllAxes(node.opset < 13 ? node.rank() : first + 1);
  axes.erase(axes.begin(), axes.begin() + first);
  return axes;
}

StatusOr<Node*> Softmax(Import& node) {
  ASSIGN_OR_RETURN(const Ints axes, SoftmaxAxes(node));
  return node.Add(op::kSoftmax, node.inputs, {{attr::kAxes, axes}});
}

StatusOr<Node*> LogSoftmax(Import& node) {
  ASSIGN_OR_RETURN(const Ints axes, SoftmaxAxes(node));
  const Term x = Widened(node), below = x - Over(axes, kMax, x);
  return (below - LogSum(Term::Of(op::kExp, {below}), axes)).RoundedTo(node.dtype());
}

// `groups` is 0 for instance norm. A scale of ones and a bias of zeros become scalars: torch writes
// group norm as an instance norm with those, and applies the real ones after a reshape.
StatusOr<Node*> Norm(Import& node, int64_t groups) {
  RETURN_IF_ERROR(CheckFloat(*node.inputs[0], "operand", std::max(node.rank(), 2)));
  std::vector<Node*> operands = {node.inputs[0]};
  const Dim& channels = node.shape()[1];
  for (const size_t i : {1, 2}) {
    Node* vector = node.inputs[i];
    if (groups > 0 && node.opset < 21) {  // It has one entry for each group.
      ASSIGN_OR_RETURN(vector, node.Reshape(vector, {groups, 1}));
      ASSIGN_OR_RETURN(vector, node.Expand(vector, {groups, channels / groups}));
      ASSIGN_OR_RETURN(vector, node.Reshape(vector, {channels}));
    }
    const std::optional<Shape> values = KnownElements(*vector);
    const bool neutral = values && channels == std::ranges::count(*values, Dim(i == 1)) &&
                         channels == std::ssize(*values);
    ASSIGN_OR_RETURN(operands.emplace_back(),
                     neutral ? node.Scalar(i == 1) : node.Along(vector, 1));
  }
  return node.Add(op::kAffineGroupNorm, operands,
                  {{attr::kGroups, groups}, {attr::kEpsilon, node.Float("epsilon", 1e-5f)}});
}

StatusOr<Node*> LayerNorm(Import& node) {
  if (node.Int("stash_type", 1) != 1) return InvalidArgumentError("its statistics must be in fp32");
  ASSIGN_OR_RETURN(const int64_t first, node.Axis(-1));
  Ints axes = AllAxes(node.rank());
  axes.erase(axes.begin(), axes.begin() + first);
  Node* bias = node.Optional(2) ? node.inputs[2] : node.Scalar(0);
  const float epsilon = node.Float("epsilon", 1e-5f);
  if (node.proto.output.size() > 1) {
    const Term x = Widened(node), mean = Over(axes, kMean, x), centred = x - mean;
    const Term deviation = Term::Of(op::kSqrt, {Over(axes, kMean, centred * centred) + epsilon});
    for (const Term& statistic : {mean, 1 / deviation}) {
      ASSIGN_OR_RETURN(node.later_outputs.emplace_back(), statistic.RoundedTo(DType::kF32));
    }
  }
  return node.Add(op::kLayerNorm, {node.inputs[0], node.inputs[1], bias},
                  {{attr::kAxes, axes}, {attr::kEpsilon, epsilon}});
}

StatusOr<Node*> GroupNorm(Import& node) {
  const int64_t groups = node.Int("num_groups", 0);
  node.Int("stash_type", 1);
  return groups > 0 ? Norm(node, groups)
                    : InvalidArgumentError("it cannot have ", groups, " groups");
}

OnnxRule ReduceRule(Mode mode) {
  const auto build = [mode](Import& node) { return Reduce(node, mode); };
  if (!mode) return {1, 2, build, "", "Only in shape arithmetic, such as on the result of `Shape`"};
  if (mode == kMean) return {1, 2, build, "reduce", "Of floats, over constant axes"};
  return {1, 2, build, mode == kSum ? "reduce, cumsum" : "reduce, arg_max, gather",
          "Over constant axes"};
}

}  // namespace

OnnxRules ReductionRules() {
  return {
      {"GlobalAveragePool", {1, 1, [](Import& node) { return GlobalPool(node, kMean); }, "reduce"}},
      {"GlobalMaxPool", {1, 1, [](Import& node) { return GlobalPool(node, kMax); }, "reduce"}},
      {"GroupNormalization", {3, 3, GroupNorm, "affine_group_norm"}},
      {"InstanceNormalization",
       {3, 3, [](Import& node) { return Norm(node, 0); }, "affine_group_norm"}},
      {"LRN", {1, 1, LocalResponseNorm, "avg_pool, pow"}},
      {"LayerNormalization", {2, 3, LayerNorm, "layer_norm"}},
      {"LogSoftmax", {1, 1, LogSoftmax, "reduce, exp, log"}},
      {"LpNormalization", {1, 1, LpNorm, "reduce, div"}},
      {"ReduceL1", SumRule(L1)},
      {"ReduceL2", SumRule(L2)},
      {"ReduceLogSum", SumRule(LogSum)},
      {"ReduceLogSumExp", SumRule(LogSumExp)},
      {"ReduceMax", ReduceRule(kMax)},
      {"ReduceMean", ReduceRule(kMean)},
      {"ReduceMin", ReduceRule(kMin)},
      {"ReduceProd", ReduceRule(std::nullopt)},
      {"ReduceSum", ReduceRule(kSum)},
      {"ReduceSumSquare", SumRule(SumSquare)},
      {"Softmax", {1, 1, Softmax, "softmax"}},
  };
}

}  // namespace detfuse
