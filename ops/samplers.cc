#include "ops/samplers.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace detfuse {
namespace {

using enum Condition::Relation;
using sampling::Coordinates;
using sampling::Rule;

constexpr int kMaxBlendedAxes = 3;

// A float is a fraction. Past these bounds no extent could tell one scale from another.
std::pair<Dim, Dim> AsFraction(float scale) {
  constexpr int kDigits = 24;
  int exponent = 0;
  const float mantissa = std::frexp(std::clamp(scale, 0x1p-32f, 0x1p32f), &exponent);
  const auto over = static_cast<int64_t>(std::ldexp(mantissa, std::max(exponent, kDigits)));
  const int64_t under = int64_t{1} << std::max(kDigits - exponent, 0);
  return {over / std::gcd(over, under), under / std::gcd(over, under)};
}

// Each position is `(at * step + offset) / divisor`, and each rounding adds to the offset.
void MakeExact(SampledAxis& axis) {
  auto [to, from] = axis.scale != 0 ? AsFraction(axis.scale) : std::pair(axis.out, axis.in);
  const Coordinates coordinates = axis.coordinates;
  if (coordinates == Coordinates::kAlignCorners) {
    to = axis.out - 1;
    from = axis.in - 1;
  }
  to = Max(to, 1);
  axis.step = from * 2;
  axis.divisor = to * 2;
  if (coordinates == Coordinates::kTfHalfPixel) axis.offset = from;
  if (coordinates == Coordinates::kHalfPixel) axis.offset = from - to;
  if (coordinates == Coordinates::kPytorchHalfPixel)
    axis.offset = (from - to) * Min(axis.out - 1, 1);
  if (coordinates == Coordinates::kHalfPixelSymmetric)
    axis.offset = (axis.in - 1) * to - (axis.out - 1) * from;
  axis.offset = axis.offset + (axis.rule == Rule::kCeil               ? axis.divisor - 1
                               : axis.rule == Rule::kRoundPreferCeil  ? to
                               : axis.rule == Rule::kRoundPreferFloor ? to - 1
                                                                      : 0);
  axis.rule = Rule::kExact;
}

// Around an axis that is not scaled, margins are a pad.
void AddMargins(const Node& resize, size_t i, SampledAxis& axis) {
  const auto of = [&](const Shape& margins) { return margins.empty() ? Dim(0) : margins[i]; };
  axis.before = of(resize.get(attr::kBefore));
  axis.after = of(resize.get(attr::kAfter));
  if (axis.before == 0 && axis.after == 0) return;
  axis.inset = axis.rule != Rule::kKeep;
  if (!axis.inset)
    axis = {Rule::kConstant, axis.in, axis.before + axis.in + axis.after, axis.before};
}

StatusOr<Shape> SampledShape(const Node& node, Decision& valid) {
  Shape shape;
  int blended = 0;
  for (const SampledAxis& axis : SampledAxes(node)) {
    if (axis.rule > Rule::kConstant) {
      valid.Require(
          {Cat("axis ", shape.size(), " of the operand"), axis.in, kAtLeast, Min(axis.out, 1)});
    }
    for (const Dim& shift : {axis.before, axis.before * -1}) {
      valid.Require({"the padding", shift, kAtMost, kMaxExtent});
    }
    if (axis.step.constant().value_or(0) > kMaxExtent) {  // Kernels compute it in 64 bits.
      valid.Require(
          {"the resized extent", axis.out, kAtMost, (int64_t{1} << 62) / *axis.step.constant()});
    }
    blended += axis.rule == Rule::kLinear;
    if (axis.inset) RequireExtents({axis.out}, valid);
    shape.push_back(axis.inset ? axis.before + axis.out + axis.after : axis.out);
  }
  if (blended > kMaxBlendedAxes)
    return InvalidArgumentError("it interpolates along more than ", kMaxBlendedAxes, " axes");
  if (blended > 0 && !IsFloat(node.type.dtype))
    return InvalidArgumentError("it interpolates, so it must give floats, not ", node.type.dtype);
  RequireExtents(shape, valid);
  return shape;
}

Status CheckLength(const Node& node, std::string_view name, size_t length) {
  const Type& type = node.data().type;
  if (length == type.shape.size() && length > 0) return {};
  return InvalidArgumentError(name, " has ", length, " entries but needs one for each axis of ",
                              type);
}

StatusOr<Shape> ResizeShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckLength(node, "shape", node.get(attr::kShape).size()));
  if (IsFloat(node.data().type.dtype) && !IsFloat(node.type.dtype))
    return InvalidArgumentError("it cannot turn floats into ", node.type.dtype);
  for (const auto& margins : {attr::kBefore, attr::kAfter}) {
    if (!node.get(margins).empty())
      RETURN_IF_ERROR(CheckLength(node, margins.name, node.get(margins).size()));
  }
  const Numbers& scales = node.get(attr::kScales);
  if (!scales.empty()) RETURN_IF_ERROR(CheckLength(node, "scales", scales.size()));
  if (!std::ranges::all_of(scales, [](float scale) { return scale > 0 && std::isfinite(scale); })) {
    return InvalidArgumentError("scales ", Bracketed(scales), " must be positive and finite");
  }
  if (const Shape& computed = node.get(attr::kScaleBits); !computed.empty()) {
    RETURN_IF_ERROR(CheckLength(node, "scale_bits", computed.size()));
    if (!scales.empty() || node.get(attr::kExact))
      return InvalidArgumentError("scale_bits go with neither scales nor exact");
    for (const Dim& bits : computed) {
      valid.Require({"a scale, as bits,", bits, kAtLeast, 1});
      valid.Require({"a scale, as bits,", bits, kAtMost, dim::BitsOf(FLT_MAX)});
    }
  }
  return SampledShape(node, valid);
}

StatusOr<Shape> PadShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckLength(node, "before", node.get(attr::kBefore).size()));
  RETURN_IF_ERROR(CheckLength(node, "after", node.get(attr::kAfter).size()));
  return SampledShape(node, valid);
}

StatusOr<Shape> TakeChannelsShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckFloat(node.data(), "map", 4));
  RETURN_IF_ERROR(CheckList(node, attr::kRange, 2, 0));
  valid.Require(
      {"the channel count", node.data().type.shape[1], kAtLeast, node.get(attr::kRange)[1]});
  return SampledShape(node, valid);
}

template <class From, class T>
void SampleAs(Evaluation& e) {
  const Tensor& from = e.operands[0];
  std::vector<std::vector<sampling::Tap>> taps;
  Ints corners;
  for (const SampledAxis& symbolic : SampledAxes(e.node)) {
    const auto wide = [&](const Dim& dim) { return dim.Evaluate(e.bindings); };
    const auto value = [&](const Dim& dim) { return static_cast<int>(wide(dim)); };
    const float scale =
        symbolic.scale_bits ? dim::FloatOf(wide(*symbolic.scale_bits)) : symbolic.scale;
    const sampling::Axis axis{symbolic.rule,          value(symbolic.in),    value(symbolic.out),
                              value(symbolic.before), symbolic.coordinates,  scale,
                              wide(symbolic.step),    wide(symbolic.offset), wide(symbolic.divisor),
                              symbolic.inset};
    taps.emplace_back();
    for (int at = 0; at < e.result.shape[corners.size()]; ++at) taps.back().push_back(axis.At(at));
    corners.push_back(axis.rule == Rule::kLinear ? 2 : 1);
  }
  T* out = e.result.as<T>();
  ForEachIndex(e.result.shape, [&](const Ints& index) {
    for (int axis = 0; axis < from.rank(); ++axis) {
      if (taps[axis][index[axis]].low >= 0) continue;
      *out++ = CastElement<T>(FillOf(e.node));
      return;
    }
    using Sum = std::conditional_t<std::is_integral_v<T>, T, double>;
    auto sum = static_cast<Sum>(-0.0);
    ForEachIndex(corners, [&](const Ints& corner) {
      int64_t offset = 0;
      Sum weight = 1;
      for (int axis = 0; axis < from.rank(); ++axis) {
        const sampling::Tap& tap = taps[axis][index[axis]];
        offset += (corner[axis] ? tap.high : tap.low) * from.strides[axis];
        weight *= static_cast<Sum>(corner[axis] ? tap.weight : 1 - tap.weight);
      }
      sum += weight * static_cast<Sum>(from.as<From>()[offset]);
    });
    *out++ = sum;
  });
}

void EvaluateSampler(Evaluation& e) {
  if (IsFloat(e.operands[0].dtype)) return SampleAs<float, float>(e);
  IsFloat(e.result.dtype) ? SampleAs<int64_t, float>(e) : SampleAs<int64_t, int64_t>(e);
}

StatusOr<Shape> ExtentsShape(const Node& node, Decision& valid) {
  const Shape &values = node.get(attr::kValues), &shape = node.get(attr::kShape);
  RequireExtents(shape, valid);
  if (const size_t steps = node.get(attr::kSteps).size();
      steps > 0 && (steps != shape.size() || values.size() != 1))
    return InvalidArgumentError("steps need one value, and an entry for each axis");
  if (values.size() == 1 || (!values.empty() && values.size() <= kMaxListedExtents &&
                             IsConstant(shape) && Product(shape) == std::ssize(values))) {
    return shape;
  }
  return InvalidArgumentError(values.size(), " values cannot fill ", Bracketed(shape));
}

void EvaluateExtents(Evaluation& e) {
  const Ints values = Evaluate(e.node.get(attr::kValues), e.bindings);
  const Ints steps = Evaluate(StepsOf(e.node), e.bindings);
  Ints elements;
  ForEachIndex(e.result.shape, [&](const Ints& index) {
    const uint64_t moved =
        std::inner_product(index.begin(), index.end(), steps.begin(), uint64_t{0},
                           std::plus<uint64_t>(), std::multiplies<uint64_t>());
    elements.push_back(values.size() == 1 ? values[0] + moved : values[moved]);
  });
  CopyElements(Tensor::Integers(elements, e.result.shape), e.result);
}

}  // namespace

Shape StepsOf(const Node& node) {
  if (node.get(attr::kValues).size() > 1) return DenseStrides(node.type.shape, Layout::kRowMajor);
  return node.get(attr::kSteps).empty() ? Shape(node.type.rank()) : node.get(attr::kSteps);
}

std::vector<SampledAxis> SampledAxes(const Node& node) {
  std::vector<SampledAxis> axes;
  for (const Dim& in : node.data().type.shape) {
    const size_t i = axes.size();
    SampledAxis& axis = axes.emplace_back(SampledAxis{Rule::kKeep, in, in, 0});
    if (node.is(op::kResize)) {
      const Numbers& scales = node.get(attr::kScales);
      axis.out = node.get(attr::kShape)[i];
      axis.scale = scales.empty() ? 0 : scales[i];
      if (const Shape& bits = node.get(attr::kScaleBits); !bits.empty()) {
        axis.scale = dim::FloatOf(bits[i].constant().value_or(0));
        if (!bits[i].constant()) axis.scale_bits = bits[i];
      }
      axis.coordinates = node.get(attr::kCoordinates);
      if (axis.out != in || axis.scale_bits || (axis.scale != 0 && axis.scale != 1))
        axis.rule = node.get(attr::kResizeMode);
      if (node.get(attr::kExact) && axis.rule != Rule::kKeep && axis.rule != Rule::kLinear)
        MakeExact(axis);
      AddMargins(node, i, axis);
    } else if (node.is(op::kPad)) {
      axis.before = node.get(attr::kBefore)[i];
      axis.out = axis.before + in + node.get(attr::kAfter)[i];
      if (axis.out != in || axis.before != 0) axis.rule = node.get(attr::kPadMode);
    } else if (i == 1) {
      const Ints& range = node.get(attr::kRange);
      axis = {Rule::kConstant, in, range[1] - range[0], -range[0]};
    }
  }
  return axes;
}

std::vector<OpDef> SamplerOps() {
  constexpr OpKind kSampler = OpKind::kSampler;
  std::vector<OpDef> ops = {
      OpDef(op::kResize, kSampler, "x",
            Cat("Nearest, with the rounding that `mode` names, or linear along at most ",
                kMaxBlendedAxes,
                " axes. Source positions are as in ONNX. The scales come from `scales`, from "
                "`scale_bits` (symbolic expressions for their fp32 bit patterns), or else from the "
                "ratio of the sizes. Positions are computed in fp32, unless a nearest resize has "
                "`exact=true`. `before` and `after` pad the result with `value`. An integer "
                "operand may have a float result, if you state that type"),
            {{attr::kShape, Shape{}},
             {attr::kScales, Numbers{}},
             {attr::kScaleBits, Shape{}},
             {attr::kResizeMode, Rule::kFloor},
             {attr::kCoordinates, Coordinates::kAsymmetric},
             {attr::kExact, false},
             {attr::kBefore, Shape{}},
             {attr::kAfter, Shape{}},
             {attr::kValue, 0.0f}},
            ResizeShape, EvaluateSampler),
      OpDef(op::kPad, kSampler, "x",
            "Adds elements before and after each axis. A negative amount removes them",
            {{attr::kBefore, Shape{}},
             {attr::kAfter, Shape{}},
             {attr::kPadMode, Rule::kConstant},
             {attr::kValue, 0.0f}},
            PadShape, EvaluateSampler),
      OpDef(op::kTakeChannels, kSampler, "map",
            "The channels from `range[0]` up to `range[1]`. When convs are merged into one kernel, "
            "this op selects the channels of one original conv for its epilogue",
            {{attr::kRange, Ints{}}}, TakeChannelsShape, EvaluateSampler),
      {.name = op::kExtents,
       .kind = kSampler,
       .summary =
           Cat("A tensor computed from symbolic dimensions. `values` lists its elements, up to ",
               kMaxListedExtents,
               ". If `values` has one entry, each element is that entry plus the dot product of "
               "its index with `steps`, as for a `Range`"),
       .attributes = {{attr::kValues, Shape{}}, {attr::kShape, Shape{}}, {attr::kSteps, Shape{}}},
       .shape = ExtentsShape,
       .evaluate = EvaluateExtents,
       .result = DType::kI64},
  };
  ops[0].takes = Takes::kAny;  // A resize checks its own types.
  return ops;
}

}  // namespace detfuse
