// Reductions, Softmax and the norms.
#include <algorithm>

#include "frontend/onnx/cut.h"
#include "frontend/onnx/node.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

using enum ReduceMode;
using Mode = std::optional<ReduceMode>;  // None for a product, which only sizes may have.

// A list of sizes, or a mask whose rows are being counted, is reduced at import.
std::optional<Dim> ReduceKnown(const Import& node, Mode mode) {
  const Node& x = *node.inputs[0];
  if (mode == kSum && x.is(op::kCast) && !IsFloat(x.type.dtype))
    return node.state.selections.Count(x.data(), Describe(node.proto));
  const bool rounds = IsFloat(x.type.dtype) && mode != kMax && mode != kMin;
  const std::optional<Shape> values = rounds ? std::nullopt : KnownElements(x);
  if (!values || values->empty() || mode == kMean) return std::nullopt;
  Dim result = values->front();
  for (size_t i = 1; i < values->size(); ++i) {
    constexpr int kMaxTerms = 256;
    const Dim& value = (*values)[i];
    if (result.Complexity() > kMaxTerms) return std::nullopt;
    result = mode == kSum   ? result + value
             : !mode        ? result * value
             : mode == kMax ? Max(result, value)
                            : Min(result, value);
  }
  return result;
}

StatusOr<Node*> Reduce(Import& node, Mode mode) {
  ASSIGN_OR_RETURN(Ints axes, node.ListOrInput("axes", 1));
  const bool keeps = node.Int("keepdims", 1) != 0,
             may_skip = node.Int("noop_with_empty_axes", 0) != 0;
  ASSIGN_OR_RETURN(
      axes, NormalAxes(axes.empty() && !may_skip ? AllAxes(node.rank()) : axes, node.rank()));
  if (axes.empty()) return node.inputs[0];
  std::ranges::sort(axes);
  const Shape shape = Reduced(node.shape(), axes, keeps);
  if (const std::optional<Dim> known =
          Product(shape) == 1 ? ReduceKnown(node, mode) : std::nullopt) {
    return node.state.extents.Make({*known}, shape, node.inputs[0]->type.dtype);
  }
  if (!mode) return InvalidArgumentError("it is supported only on a list of sizes");
  ASSIGN_OR_RETURN(Node * result, node.Add(op::kReduce, {node.inputs[0]},
                                           {{attr::kAxes, axes}, {attr::kReduceMode, *mode}}));
  return node.Reshape(result, shape);
}

StatusOr<Node*> GlobalPool(Import& node, ReduceMode mode) {
  Ints axes = AllAxes(node.rank());
  std::erase_if(axes, [](int64_t axis) { return axis < 2; });
  return node.Add(op::kReduce, node.inputs, {{attr::kAxes, axes}, {attr::kReduceMode, mode}});
}

// Before opset 13, every axis from `axis` on takes part.
StatusOr<Node*> Softmax(Import& node) {
  ASSIGN_OR_RETURN(const int64_t first, node.Axis(node.opset < 13 ? 1 : -1));
  Ints axes = AllAxes(node.opset < 13 ? node.rank() : first + 1);
  axes.erase(axes.begin(), axes.begin() + first);
  return node.Add(op::kSoftmax, node.inputs, {{attr::kAxes, axes}});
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
  return node.Add(op::kLayerNorm, {node.inputs[0], node.inputs[1], bias},
                  {{attr::kAxes, axes}, {attr::kEpsilon, node.Float("epsilon", 1e-5f)}});
}

StatusOr<Node*> GroupNorm(Import& node) {
  const int64_t groups = node.Int("num_groups", 0);
  node.Int("stash_type", 1);
  return groups > 0 ? Norm(node, groups)
                    : InvalidArgumentError("it cannot have ", groups, " groups");
}

OnnxRule ReduceRule(Mode mode) {
  const bool sizes_only = !mode;
  return {1, 2, [mode](Import& node) { return Reduce(node, mode); }, sizes_only ? "" : "reduce",
          sizes_only ? "Of a list of sizes" : "Of floats, over constant axes"};
}

}  // namespace

OnnxRules ReductionRules() {
  return {
      {"GlobalAveragePool", {1, 1, [](Import& node) { return GlobalPool(node, kMean); }, "reduce"}},
      {"GlobalMaxPool", {1, 1, [](Import& node) { return GlobalPool(node, kMax); }, "reduce"}},
      {"GroupNormalization", {3, 3, GroupNorm, "affine_group_norm"}},
      {"InstanceNormalization",
       {3, 3, [](Import& node) { return Norm(node, 0); }, "affine_group_norm"}},
      {"LayerNormalization", {2, 3, LayerNorm, "layer_norm", "Only its first output"}},
      {"ReduceMax", ReduceRule(kMax)},
      {"ReduceMean", ReduceRule(kMean)},
      {"ReduceMin", ReduceRule(kMin)},
      {"ReduceProd", ReduceRule(std::nullopt)},
      {"ReduceSum", ReduceRule(kSum)},
      {"Softmax", {1, 1, Softmax, "softmax"}},
  };
}

}  // namespace detfuse
