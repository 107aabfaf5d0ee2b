// `tests/provider/test_differential.py` holds these rules to the oldest and newest releases.
#include <cmath>

#include "frontend/onnx/onnxruntime.h"
#include "ops/indexing.h"
#include "ops/samplers.h"
#include "ops/selection.h"
#include "ops/window.h"

namespace detfuse {
namespace {

using sampling::Coordinates;
using sampling::Rule;

Status Differs(std::string_view how) { return InvalidArgumentError("ONNX Runtime ", how); }

// Whether fp32 holds every position of a nearest resize well enough to tell a tie.
bool HasExactPositions(const SampledAxis& axis) {
  constexpr int kParts = 16;
  if (axis.coordinates == Coordinates::kAlignCorners) return true;
  if (axis.scale == 0) {
    const std::optional<int64_t> ratio = Quotient(axis.out * kParts, axis.in).constant();
    return ratio && axis.in * *ratio == axis.out * kParts &&
           axis.coordinates != Coordinates::kHalfPixelSymmetric;
  }
  const float parts = axis.coordinates == Coordinates::kHalfPixelSymmetric ? 1 : kParts;
  return axis.scale * parts == std::floor(axis.scale * parts);
}

// Whether a constant that is not finite is a few elementwise steps away, as after `masked_fill`.
bool FollowsInfinity(const Node& node, int depth = 4) {
  if (node.is(OpKind::kConstant)) {
    return std::ranges::any_of(ToVector<float>(node.value).value_or(Numbers()),
                               [](float x) { return !std::isfinite(x); });
  }
  const auto follows = [&](const Node* operand) { return FollowsInfinity(*operand, depth - 1); };
  return depth > 0 && !node.is(OpKind::kAnchor) && std::ranges::any_of(node.operands, follows);
}

// As far as a few steps show.
bool IsPositive(const Node& node, int depth = 4) {
  if (node.is(OpKind::kConstant))
    return std::ranges::all_of(ToVector<float>(node.value).value_or(Numbers{0}),
                               [](float x) { return x > 0; });
  const auto positive = [&](const Node* operand) {
    return depth > 0 && IsPositive(*operand, depth - 1);
  };
  if (node.is(op::kClip)) return positive(node.operands[1]) && positive(node.operands[2]);
  if (node.is(op::kMax)) return std::ranges::any_of(node.operands, positive);
  return node.is(op::kDiv) && std::ranges::all_of(node.operands, positive);
}

// Whether an op since the last conv or product may make a NaN of finite numbers. A run checks only
// its part's inputs for those.
bool MayFollowNan(const Node& node) {
  NodeSet seen;
  bool found = false;
  WalkBack({&node}, [&](const Node* at) {
    if (at->has(kMultiplies) || at->is(OpKind::kOpaque) || !seen.insert(at).second) return false;
    const bool divides = at->is(op::kDiv, OpId("fmod")) && IsFloat(at->type.dtype);
    if (divides || at->is(op::kSqrt, op::kLog, op::kLog2, OpId("pow"))) {
      const Node& risky = *at->operands[divides];
      found |= !risky.is(OpKind::kConstant) && !risky.is(op::kExtents) && !IsPositive(risky);
    }
    return &node == at || IsFloat(at->type.dtype);
  });
  return found;
}

void AtLeast(std::string subject, const Dim& value, const Dim& bound, Decision& alike) {
  if (!(value - bound).IsKnownNonNegative())
    alike.Require({std::move(subject), value, Condition::Relation::kAtLeast, bound});
}

void NotEmpty(const Shape& shape, Decision& alike) {
  for (const Dim& extent : shape) AtLeast("an extent", extent, 1, alike);
}

Shape ElementsOf(const onnx::NodeProto& proto, int i, Importer& importer) {
  const Node* input = i < std::ssize(proto.input) ? importer.ValueOf(proto.input[i]) : nullptr;
  return input ? KnownElements(*input).value_or(Shape()) : Shape();
}

int64_t IntOf(const onnx::NodeProto& proto, const std::string& name, int64_t fallback) {
  const auto found = std::ranges::find(proto.attribute, name, &onnx::AttributeProto::name);
  return found == proto.attribute.end() ? fallback : found->i;
}

// The rules for these need the operands, whose names are gone once a branch is imported.
Status CheckBranches(const onnx::NodeProto& proto) {
  for (const onnx::AttributeProto& attribute : proto.attribute) {
    for (const onnx::NodeProto& inner : attribute.g.node) {
      if (inner.op_type == "Slice" || inner.op_type == "Reshape" || IntOf(inner, "sorted", 1) == 0)
        return Differs(Cat("may have its own way with ", Describe(inner)));
      RETURN_IF_ERROR(CheckBranches(inner));
    }
  }
  return {};
}

Status CheckSlice(const onnx::NodeProto& proto, Importer& importer) {
  const Shape ends = ElementsOf(proto, 2, importer), steps = ElementsOf(proto, 4, importer);
  for (size_t i = 0; i < std::min(ends.size(), steps.size()); ++i) {
    if (steps[i].constant() < 0 && ends[i].constant() >= INT32_MAX)
      return Differs("takes a backward slice that ends at the largest integer to the start");
  }
  return {};
}

// Sums of such small fractions are exact.
Status CheckRange(const onnx::NodeProto& proto, Importer& importer) {
  constexpr float kParts = 16;
  for (const int i : {0, 2}) {
    const Node* number = importer.ValueOf(proto.input[i]);
    if (number && !IsFloat(number->type.dtype)) continue;
    const bool fixed = number && number->is(OpKind::kConstant);
    const Numbers value = fixed ? ToVector<float>(number->value).value_or(Numbers()) : Numbers();
    if (value.size() != 1 || value[0] * kParts != std::floor(value[0] * kParts))
      return Differs("adds up the steps of a range in fp32, with their rounding errors");
  }
  return {};
}

// A size that turns out 0 stands for the input's extent.
void GuardReshape(const onnx::NodeProto& proto, Importer& importer, Decision& alike) {
  if (IntOf(proto, "allowzero", 0) != 0) return;
  const Node* data = importer.ValueOf(proto.input[0]);
  const Shape from = data ? data->type.shape : Shape(), to = ElementsOf(proto, 1, importer);
  for (size_t i = 0; i < std::min(from.size(), to.size()); ++i) {
    if (!to[i].constant() && to[i] != from[i])
      AtLeast("a computed size", to[i], Min(from[i], 1), alike);
  }
}

Status GuardWindow(const Node& node, Decision& alike) {
  const bool pool = !node.has(kConvolves), same = node.get(attr::kPadding) != Padding::kExplicit;
  const Window window = WindowOf(node);
  // 1.24 counts the last rows of padding by the first columns'.
  if (node.is(op::kAvgPool) && node.get(attr::kCountPads) &&
      (node.get(attr::kCeil) || !(window[1].pad - window[0].far_pad).IsKnownNonNegative()))
    return Differs("counts this window's padding in its own way");
  NotEmpty({node.data().type.shape[1]}, alike);
  for (int i = 0; const auto& [in, out, taps, pad, far_pad, stride, dilation] : window) {
    const Dim reach = (taps - 1) * dilation + 1;
    if (node.is(op::kConvTranspose)) {
      const Dim excess = reach + node.get(attr::kOutputPadding)[i++] - stride;
      if (same && !excess.IsKnownNonNegative())
        return Differs("gives a smaller map when a SAME stride passes its window");
      continue;
    }
    NotEmpty({in}, alike);
    // It lets SAME padding go below 0, and halves that towards 0.
    const Dim padding = in.constant() ? (out - 1) * stride + reach - in : reach - stride;
    if (same && !(padding + 1).IsKnownNonNegative())
      return Differs("shifts a SAME window whose stride passes it");
    if (same && pool && dilation > 1) return Differs("pads a dilated pool as if it were not");
    if (!pool || same) continue;
    AtLeast("the padded map", in + pad + far_pad, reach, alike);
    AtLeast("the map", in, dilation, alike);  // Or a window might miss it.
  }
  return {};
}

Status GuardResize(const Node& node, Decision& alike) {
  std::optional<Dim> change;
  for (const SampledAxis& axis : SampledAxes(node)) {
    if (axis.rule == Rule::kKeep) continue;
    if (axis.scale_bits) return Differs("rounds a size by a computed scale as its release has it");
    if (axis.rule == Rule::kExact && !HasExactPositions(axis))
      return Differs("breaks the ties of this nearest resize by fp32's rounding errors");
    NotEmpty({axis.in, axis.out}, alike);
    if (axis.scale == 0) continue;
    change = change.value_or(0) + (axis.out - axis.in) * (axis.scale > 1 ? 1 : -1);
    // Some releases round the product to fp32 first, and some do not.
    constexpr int64_t kUnit = int64_t{1} << 32;
    const Dim exact = axis.in * std::llround(std::min(axis.scale, 0x1p20f) * kUnit) / kUnit;
    AtLeast("the exactly scaled extent", exact, axis.out, alike);
  }
  // It copies a map whose shape stays, whatever the scales.
  if (change) AtLeast("the change of size", *change, 1, alike);
  return {};
}

void GuardPad(const Node& node, Decision& alike) {
  for (const SampledAxis& axis : SampledAxes(node)) {
    if (axis.rule == Rule::kKeep) continue;
    const Dim after = axis.out - axis.in - axis.before;
    const Dim kept = axis.in + Min(axis.before, 0) + Min(after, 0);
    AtLeast("what is kept", kept, 1, alike);
    if (axis.rule != Rule::kReflect && axis.rule != Rule::kWrap) continue;
    AtLeast("what is kept", kept, Max(axis.before, after) + (axis.rule == Rule::kReflect), alike);
  }
}

// A no in `alike` comes before the failure that it returns.
Status GuardOperator(const onnx::NodeProto& proto, const Nodes& made, Importer& importer,
                     Decision& alike) {
  for (const Node* node : made) {
    if (node->is(op::kMaxPool) && FollowsInfinity(node->data()))
      return Differs("takes the maximum of infinities in its own way");
    if (node->has(kConvolves) || node->has(kPools)) RETURN_IF_ERROR(GuardWindow(*node, alike));
    if (node->is(op::kResize)) RETURN_IF_ERROR(GuardResize(*node, alike));
    if (proto.op_type == "Resize" && node->has(kIndexes))
      return Differs("treats the edges of a cubic resize as its release has it");
    const bool compares =
        node->is(op::kTopK, op::kArgMax, op::kGridSample) ||
        (node->is(op::kScatter) && node->get(attr::kScatterMode) >= ScatterMode::kMin);
    if (compares && MayFollowNan(*node))
      return Differs("has its own way with a NaN, which the nodes before may make");
    if (node->is(op::kPad)) GuardPad(*node, alike);
    if (node->is(op::kReduce, op::kLayerNorm)) NotEmpty(node->data().type.shape, alike);
  }
  if (proto.op_type == "TopK" && IntOf(proto, "sorted", 1) == 0)
    return Differs("gives an unsorted TopK an order of its own");
  if (proto.op_type == "Range") return CheckRange(proto, importer);
  if (proto.op_type == "Slice") return CheckSlice(proto, importer);
  if (proto.op_type != "Reshape") return CheckBranches(proto);
  GuardReshape(proto, importer, alike);
  return {};
}

}  // namespace

StatusOr<std::vector<Condition>> OnnxRuntimeGuards(const onnx::NodeProto& proto, const Nodes& made,
                                                   Importer& importer) {
  Decision alike = Decision::Yes();
  const Status status = GuardOperator(proto, made, importer, alike);
  if (!alike) return Differs(Cat("has its own way: ", alike.reason()));
  RETURN_IF_ERROR(status);
  std::vector<Condition> guards = alike.guard();
  for (Condition& guard : guards) guard.subject = Cat(Describe(proto), ": ", guard.subject);
  return guards;
}

}  // namespace detfuse
