#include "ops/window.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

Window Slide(const Node& node, const Shape& map) {
  const Padding padding = node.get(attr::kPadding);
  const Ints& pads = node.get(attr::kPads);
  const bool transposed = node.is(op::kConvTranspose);
  Window window;
  for (int i = 0; i < 2; ++i) {
    auto& [in, out, taps, pad, far_pad, stride, dilation] = window[i];
    in = map[2 + i];
    taps = node.has(kConvolves) ? node.operands[1]->type.shape[2 + i] : node.get(attr::kKernel)[i];
    stride = node.get(attr::kStrides)[i];
    dilation = node.get(attr::kDilations)[i];
    pad = pads[i];
    far_pad = pads[2 + i];
    Dim reach = (taps - 1) * dilation + 1;
    if (transposed) reach = reach + node.get(attr::kOutputPadding)[i];
    if (padding != Padding::kExplicit) {
      out = transposed ? in * stride : CeilDiv(in, stride);
      const Dim total = Max(transposed ? reach - stride : (out - 1) * stride + reach - in, 0);
      pad = padding == Padding::kSameUpper ? total / 2 : CeilDiv(total, 2);
      far_pad = total - pad;
    } else if (transposed) {
      out = (in - 1) * stride + reach - pad - far_pad;
    } else {
      Dim slack = far_pad - reach;
      // A window may hang over the end, but must start before the far padding.
      if (!node.has(kConvolves) && node.get(attr::kCeil)) slack = Min(slack + (stride - 1), -1);
      out = (in + pad + slack) / stride + 1;
    }
  }
  return window;
}

}  // namespace

Window WindowOf(const Node& node) {
  const Shape& map = node.operands[0]->type.shape;
  if (!node.is(op::kBatchedConv)) return Slide(node, map);
  return {{{map[2], map[2], 1, 0, 0}, {map[3], map[3], 1, 0, 0}}};
}

std::vector<AttributeDef> WithWindow(std::vector<AttributeDef> own) {
  own.insert(own.end(), {{attr::kStrides, Ints{1, 1}},
                         {attr::kDilations, Ints{1, 1}},
                         {attr::kPads, Ints{0, 0, 0, 0}},  // Top, left, bottom, right.
                         {attr::kPadding, Padding::kExplicit}});
  return own;
}

StatusOr<Shape> WindowShape(const Node& node, const Dim& channels, Decision& valid) {
  RETURN_IF_ERROR(CheckList(node, attr::kStrides, 2, 1));
  RETURN_IF_ERROR(CheckList(node, attr::kDilations, 2, 1));
  RETURN_IF_ERROR(CheckList(node, attr::kPads, 4, 0));
  if (node.get(attr::kPadding) != Padding::kExplicit && node.get(attr::kPads) != Ints(4)) {
    return InvalidArgumentError("it has both pads and automatic padding");
  }
  const bool transposed = node.is(op::kConvTranspose);
  Shape shape = {node.operands[0]->type.shape[0], channels};
  const Window on_one_pixel = Slide(node, {1, 1, 1, 1});
  for (const auto& [in, out, taps, pad, far_pad, stride, dilation] : WindowOf(node)) {
    const std::string side = shape.size() == 2 ? "height" : "width";
    valid.Require({Cat("the window's ", side), taps, kAtLeast, 1});
    // Otherwise the window fits any map.
    if (transposed || on_one_pixel[shape.size() - 2].out.constant().value_or(0) < 1) {
      valid.Require({Cat("the result's ", side), out, kAtLeast, Min(in, 1)});
    }
    // Kernels compute coordinates in 32 bits.
    const Dim last = (transposed ? in + 1 : out - 1) * stride + (taps - 1) * dilation;
    for (const Dim& extent : {(transposed ? out + stride : in) + pad, last + 1}) {
      valid.Require({Cat("the padded ", side), extent, kAtMost, kMaxExtent});
    }
    shape.push_back(out);
  }
  return shape;
}

std::array<KnownAxis, 2> AxesOf(const Evaluation& e) {
  const Window window = WindowOf(e.node);
  const auto known = [&](const WindowAxis& axis) {
    const Ints v = Evaluate({axis.in, axis.out, axis.taps, axis.pad, axis.far_pad}, e.bindings);
    return KnownAxis{v[0], v[1], v[2], v[3], v[4], axis.stride, axis.dilation};
  };
  return {known(window[0]), known(window[1])};
}

}  // namespace detfuse
