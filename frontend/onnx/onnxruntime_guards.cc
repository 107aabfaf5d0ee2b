// `tests/provider/test_differential.py` holds these rules to the oldest and newest releases.
#include <cmath>

#include "frontend/onnx/onnxruntime.h"
#include "ops/samplers.h"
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

class Guards {
 public:
  Guards(const onnx::NodeProto& proto, Importer& importer, Requirements& guards)
      : proto_(proto), importer_(importer), guards_(guards) {}

  Status OfOperator() {
    if (proto_.op_type == "Slice") return OfSlice();
    if (proto_.op_type == "Reshape") return OfReshape();
    return CheckBranches(proto_);
  }

  Status Of(const Node& node) {
    if (node.is(op::kMaxPool) && FollowsInfinity(node.data()))
      return Differs("takes the maximum of infinities in its own way");
    if (node.has(kConvolves) || node.has(kPools)) return OfWindow(node);
    if (node.is(op::kResize)) return OfResize(node);
    if (node.is(op::kPad)) return OfPad(node);
    return node.is(op::kReduce, op::kLayerNorm) ? NotEmpty(node.data().type.shape) : Status();
  }

 private:
  Status AtLeast(std::string_view subject, const Dim& value, const Dim& bound) {
    if ((value - bound).IsKnownNonNegative()) return {};
    const Condition guard{Cat(subject), value, Condition::Relation::kAtLeast, bound};
    if (guard.Decide() == false) return Differs(Cat("has its own way: ", guard.Failure()));
    return guards_.Add({Cat(Describe(proto_), ": ", subject), value, guard.relation, bound});
  }

  Status NotEmpty(const Shape& shape) {
    for (const Dim& extent : shape) RETURN_IF_ERROR(AtLeast("an extent", extent, 1));
    return {};
  }

  Shape ElementsOf(int i) {
    const Node* input = i < std::ssize(proto_.input) ? importer_.ValueOf(proto_.input[i]) : nullptr;
    return input ? KnownElements(*input).value_or(Shape()) : Shape();
  }

  // The rules for these need the operands, whose names are gone once a branch is imported.
  static Status CheckBranches(const onnx::NodeProto& proto) {
    for (const onnx::AttributeProto& attribute : proto.attribute) {
      for (const onnx::NodeProto& inner : attribute.g.node) {
        if (inner.op_type == "Slice" || inner.op_type == "Reshape")
          return Differs(Cat("may have its own way with ", Describe(inner)));
        RETURN_IF_ERROR(CheckBranches(inner));
      }
    }
    return {};
  }

  Status OfSlice() {
    const Shape ends = ElementsOf(2), steps = ElementsOf(4);
    for (size_t i = 0; i < std::min(ends.size(), steps.size()); ++i) {
      if (steps[i].constant() < 0 && ends[i].constant() >= INT32_MAX)
        return Differs("takes a backward slice that ends at the largest integer to the start");
    }
    return {};
  }

  // A size that turns out 0 stands for the input's extent.
  Status OfReshape() {
    for (const onnx::AttributeProto& attribute : proto_.attribute) {
      if (attribute.name == "allowzero" && attribute.i != 0) return {};
    }
    const Node* data = importer_.ValueOf(proto_.input[0]);
    const Shape from = data ? data->type.shape : Shape(), to = ElementsOf(1);
    for (size_t i = 0; i < std::min(from.size(), to.size()); ++i) {
      if (!to[i].constant() && to[i] != from[i])
        RETURN_IF_ERROR(AtLeast("a computed size", to[i], Min(from[i], 1)));
    }
    return {};
  }

  Status OfWindow(const Node& node) {
    const bool pool = !node.has(kConvolves), same = node.get(attr::kPadding) != Padding::kExplicit;
    const Window window = WindowOf(node);
    // 1.24 counts the last rows of padding by the first columns'.
    if (node.is(op::kAvgPool) && node.get(attr::kCountPads) &&
        (node.get(attr::kCeil) || !(window[1].pad - window[0].far_pad).IsKnownNonNegative()))
      return Differs("counts this window's padding in its own way");
    RETURN_IF_ERROR(NotEmpty({node.data().type.shape[1]}));
    for (int i = 0; const auto& [in, out, taps, pad, far_pad, stride, dilation] : window) {
      const Dim reach = (taps - 1) * dilation + 1;
      if (node.is(op::kConvTranspose)) {
        const Dim excess = reach + node.get(attr::kOutputPadding)[i++] - stride;
        if (same && !excess.IsKnownNonNegative())
          return Differs("gives a smaller map when a SAME stride passes its window");
        continue;
      }
      RETURN_IF_ERROR(NotEmpty({in}));
      // It lets SAME padding go below 0, and halves that towards 0.
      const Dim padding = in.constant() ? (out - 1) * stride + reach - in : reach - stride;
      if (same && !(padding + 1).IsKnownNonNegative())
        return Differs("shifts a SAME window whose stride passes it");
      if (same && pool && dilation > 1) return Differs("pads a dilated pool as if it were not");
      if (!pool || same) continue;
      RETURN_IF_ERROR(AtLeast("the padded map", in + pad + far_pad, reach));
      RETURN_IF_ERROR(AtLeast("the map", in, dilation));  // Or a window might miss it.
    }
    return {};
  }

  Status OfResize(const Node& node) {
    std::optional<Dim> change;
    for (const SampledAxis& axis : SampledAxes(node)) {
      if (axis.rule == Rule::kKeep) continue;
      if (axis.rule == Rule::kExact && !HasExactPositions(axis))
        return Differs("breaks the ties of this nearest resize by fp32's rounding errors");
      RETURN_IF_ERROR(NotEmpty({axis.in, axis.out}));
      if (axis.scale == 0) continue;
      change = change.value_or(0) + (axis.out - axis.in) * (axis.scale > 1 ? 1 : -1);
      // Some releases round the product to fp32 first, and some do not.
      constexpr int64_t kUnit = int64_t{1} << 32;
      const Dim exact = axis.in * std::llround(std::min(axis.scale, 0x1p20f) * kUnit) / kUnit;
      RETURN_IF_ERROR(AtLeast("the exactly scaled extent", exact, axis.out));
    }
    // It copies a map whose shape stays, whatever the scales.
    return change ? AtLeast("the change of size", *change, 1) : Status();
  }

  Status OfPad(const Node& node) {
    for (const SampledAxis& axis : SampledAxes(node)) {
      if (axis.rule == Rule::kKeep) continue;
      const Dim after = axis.out - axis.in - axis.before;
      const Dim kept = axis.in + Min(axis.before, 0) + Min(after, 0);
      RETURN_IF_ERROR(AtLeast("what is kept", kept, 1));
      if (axis.rule != Rule::kReflect && axis.rule != Rule::kWrap) continue;
      RETURN_IF_ERROR(
          AtLeast("what is kept", kept, Max(axis.before, after) + (axis.rule == Rule::kReflect)));
    }
    return {};
  }

  const onnx::NodeProto& proto_;
  Importer& importer_;
  Requirements& guards_;
};

}  // namespace

Status AddOnnxRuntimeGuards(const onnx::NodeProto& proto, const Nodes& made, Importer& importer,
                            Requirements& guards) {
  Guards adder(proto, importer, guards);
  for (const Node* node : made) RETURN_IF_ERROR(adder.Of(*node));
  return adder.OfOperator();
}

}  // namespace detfuse
