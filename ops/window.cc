// Conv and pooling.
#include "ops/window.h"

#include <cmath>
#include <limits>

#include "ops/ops.h"
#include "runtime/parallel.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

// `taps` is the filter's height and width.
Window Slide(const Node& node, const Shape& map, const Shape& taps) {
  const std::string& padding = node.get<std::string>("padding");
  const Ints& pads = node.get<Ints>("pads");
  Window window;
  for (int i = 0; i < 2; ++i) {
    auto& [in, out, count, pad, stride, dilation] = window[i];
    in = map[2 + i];
    count = taps[i];
    stride = node.get<Ints>("strides")[i];
    dilation = node.get<Ints>("dilations")[i];
    const Dim reach = (count - 1) * dilation + 1;
    if (padding == "explicit") {
      pad = pads[i];
      Dim slack = pads[2 + i] - reach;
      // A window may hang over the end, but must start before the far padding.
      if (node.is("max_pool") && node.get<bool>("ceil")) slack = Min(slack + (stride - 1), -1);
      out = (in + pad + slack) / stride + 1;
    } else {
      out = CeilDiv(in, stride);
      const Dim total = Max((out - 1) * stride + reach - in, 0);
      pad = padding == "same_upper" ? total / 2 : CeilDiv(total, 2);
    }
  }
  return window;
}

Shape Taps(const Node& node, const Shape& filter) {
  return node.is("conv") ? Shape{filter[2], filter[3]} : ToShape(node.get<Ints>("kernel"));
}

StatusOr<Shape> WindowShape(const Node& node, const Dim& channels, Requirements& requirements) {
  RETURN_IF_ERROR(CheckList(node, "strides", 2, 1));
  RETURN_IF_ERROR(CheckList(node, "dilations", 2, 1));
  RETURN_IF_ERROR(CheckList(node, "pads", 4, 0));
  if (node.get<std::string>("padding") != "explicit" && node.get<Ints>("pads") != Ints(4)) {
    return Invalid("it has both pads and automatic padding");
  }
  Shape shape = {node.operands[0]->type.shape[0], channels};
  const Window on_one_pixel =
      Slide(node, {1, 1, 1, 1}, Taps(node, node.operands.back()->type.shape));
  for (const auto& [in, out, taps, pad, stride, dilation] : WindowOf(node)) {
    const std::string side = shape.size() == 2 ? "height" : "width";
    RETURN_IF_ERROR(requirements.Add({Cat("the window's ", side), taps, kAtLeast, 1}));
    if (on_one_pixel[shape.size() - 2].out.constant().value_or(0) < 1) {  // Else it fits any map.
      RETURN_IF_ERROR(requirements.Add({Cat("the result's ", side), out, kAtLeast, Min(in, 1)}));
    }
    // Kernels compute coordinates in 32 bits.
    const Dim last = (out - 1) * stride + (taps - 1) * dilation;
    for (const Dim& extent : {in + pad, last + 1}) {
      RETURN_IF_ERROR(requirements.Add({Cat("the padded ", side), extent, kAtMost, kMaxExtent}));
    }
    shape.push_back(out);
  }
  return shape;
}

StatusOr<Shape> ConvShape(const Node& node, Requirements& requirements) {
  const Node& map = *node.operands[0];
  RETURN_IF_ERROR(CheckFloat(map, "map", 4));
  RETURN_IF_ERROR(CheckFloat(*node.operands[1], "filter", 4));
  const Shape& filter = node.operands[1]->type.shape;
  const int64_t groups = node.get<int64_t>("groups");
  if (groups < 1 || groups > kMaxExtent) return Invalid("it cannot have ", groups, " groups");
  const std::string name = map.is(OpKind::kInput) ? Quoted(map.name) : "the map";
  RETURN_IF_ERROR(requirements.Add(
      {Cat("the channel count of ", name), map.type.shape[1], kEquals, filter[1] * groups}));
  RETURN_IF_ERROR(requirements.Add({"the number of filters", filter[0], kMultipleOf, groups}));
  return WindowShape(node, filter[0], requirements);
}

StatusOr<Shape> MaxPoolShape(const Node& node, Requirements& requirements) {
  RETURN_IF_ERROR(CheckFloat(*node.operands[0], "map", 4));
  RETURN_IF_ERROR(CheckList(node, "kernel", 2, 1));
  return WindowShape(node, node.operands[0]->type.shape[1], requirements);
}

// A window axis whose sizes are known.
struct Axis {
  int64_t in, out, taps, pad, stride, dilation;

  int64_t At(int64_t output, int64_t tap) const { return output * stride - pad + tap * dilation; }
  bool Inside(int64_t at) const { return at >= 0 && at < in; }
  int64_t FirstTapInside(int64_t output) const {
    return (std::max<int64_t>(-At(output, 0), 0) + dilation - 1) / dilation;
  }
};

std::array<Axis, 2> AxesOf(const Evaluation& e) {
  const Window window =
      Slide(e.node, ToShape(e.operands[0].shape), Taps(e.node, ToShape(e.operands.back().shape)));
  const auto known = [](const WindowAxis& axis) {
    const Ints v = Evaluate({axis.in, axis.out, axis.taps, axis.pad}, {});
    return Axis{v[0], v[1], v[2], v[3], axis.stride, axis.dilation};
  };
  return {known(window[0]), known(window[1])};
}

// Padding is zeros that take part, so an infinite weight gives NaN there.
void EvaluateConv(Evaluation& e) {
  const auto axes = AxesOf(e);
  const Axis &y = axes[0], &x = axes[1];
  const Tensor &map = e.operands[0], &filter = e.operands[1];
  const int64_t filters = filter.shape[0], depth = filter.shape[1];
  const int64_t per_group = filters / e.node.get<int64_t>("groups");
  ParallelFor(map.shape[0] * filters, e.threads, [&](int64_t plane) {
    const int64_t n = plane / filters, k = plane % filters;
    std::vector<double> sums(y.out * x.out);
    const float* weights = filter.as<float>() + k * filter.strides[0];
    for (int64_t c = 0; c < depth; ++c) {
      const float* channel =
          map.as<float>() + n * map.strides[0] + (k / per_group * depth + c) * map.strides[1];
      for (int64_t tap = 0; tap < y.taps * x.taps; ++tap) {
        const double weight = *weights++;
        for (int64_t oy = 0; oy < y.out; ++oy) {
          const int64_t iy = y.At(oy, tap / x.taps);
          const int64_t width = y.Inside(iy) ? x.in : 0;
          for (int64_t ox = 0, ix = x.At(0, tap % x.taps); ox < x.out; ++ox, ix += x.stride) {
            sums[oy * x.out + ox] += weight * (ix >= 0 && ix < width ? channel[iy * x.in + ix] : 0);
          }
        }
      }
    }
    std::ranges::copy(sums, e.result.as<float>() + plane * sums.size());
  });
}

// Padding takes no part. NaN wins.
void EvaluateMaxPool(Evaluation& e) {
  const auto axes = AxesOf(e);
  const Axis &y = axes[0], &x = axes[1];
  const Tensor& map = e.operands[0];
  float* out = e.result.as<float>();
  ForEachIndex(e.result.shape, [&](const Ints& i) {
    const float* channel = map.as<float>() + i[0] * map.strides[0] + i[1] * map.strides[1];
    float best = -std::numeric_limits<float>::infinity();
    for (int64_t r = y.FirstTapInside(i[2]); r < y.taps && y.Inside(y.At(i[2], r)); ++r) {
      for (int64_t s = x.FirstTapInside(i[3]); s < x.taps && x.Inside(x.At(i[3], s)); ++s) {
        const float value = channel[y.At(i[2], r) * x.in + x.At(i[3], s)];
        if (value > best || std::isnan(value)) best = value;
      }
    }
    *out++ = best;
  });
}

std::vector<AttributeDef> WithWindow(std::vector<AttributeDef> own) {
  own.insert(own.end(), {{"strides", Ints{1, 1}},
                         {"dilations", Ints{1, 1}},
                         {"pads", Ints{0, 0, 0, 0}},  // Top, left, bottom, right.
                         {"padding", "explicit", {"explicit", "same_upper", "same_lower"}}});
  return own;
}

}  // namespace

Window WindowOf(const Node& node) {
  return Slide(node, node.operands[0]->type.shape, Taps(node, node.operands.back()->type.shape));
}

std::vector<OpDef> WindowOps() {
  return {
      // `tf32` allows fp32 operands to be rounded to 10 mantissa bits.
      {"conv", OpKind::kAnchor, 2, 2, WithWindow({{"groups", int64_t{1}}, {"tf32", false}}),
       ConvShape, EvaluateConv},
      {"max_pool", OpKind::kAnchor, 1, 1, WithWindow({{"kernel", Ints{}}, {"ceil", false}}),
       MaxPoolShape, EvaluateMaxPool},
  };
}

}  // namespace detfuse
