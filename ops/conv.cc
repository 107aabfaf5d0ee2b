// Plain, transposed, deformable, batched and integer conv.
#include <cmath>

#include "base/parallel.h"
#include "ops/ops.h"
#include "ops/window.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

Status CheckBytes(const Node& operand, std::string_view role, int rank) {
  if (IsByte(operand.type.dtype) && operand.type.rank() == rank) return {};
  return InvalidArgumentError("the ", role, " must be i8 or u8 of rank ", rank, ", not ",
                              operand.type);
}

Status CheckChannels(const Node& node, Decision& valid) {
  const Node& map = *node.operands[0];
  const auto check = node.is(op::kIntegerConv) ? CheckBytes : CheckFloat;
  RETURN_IF_ERROR(check(map, "map", 4));
  RETURN_IF_ERROR(check(*node.operands[1], "filter", 4));
  const Shape& filter = node.operands[1]->type.shape;
  const int64_t groups = node.get(attr::kGroups);
  if (groups < 1 || groups > kMaxExtent)
    return InvalidArgumentError("it cannot have ", groups, " groups");
  const std::string name = map.is(OpKind::kInput) ? Quoted(map.name) : "the map";
  valid.Require(
      {Cat("the channel count of ", name), map.type.shape[1], kEquals, filter[1] * groups});
  valid.Require({"the number of filters", filter[0], kMultipleOf, groups});
  return {};
}

StatusOr<Shape> ConvShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckChannels(node, valid));
  return WindowShape(node, node.operands[1]->type.shape[0], valid);
}

StatusOr<Shape> ConvTransposeShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckList(node, attr::kOutputPadding, 2, 0));
  return ConvShape(node, valid);
}

StatusOr<Shape> DeformConvShape(const Node& node, Decision& valid) {
  ASSIGN_OR_RETURN(Shape shape, ConvShape(node, valid));
  const int64_t groups = node.get(attr::kOffsetGroups);
  if (groups < 1 || groups > kMaxExtent)
    return InvalidArgumentError("it cannot have ", groups, " offset groups");
  valid.Require({"the channel count", node.data().type.shape[1], kMultipleOf, groups});
  const Shape& filter = node.operands[1]->type.shape;
  for (size_t i = 2; i < node.operands.size(); ++i) {
    const std::string role = i == 2 ? "offsets" : "mask";
    RETURN_IF_ERROR(CheckFloat(*node.operands[i], role, 4));
    Shape needed = shape;
    needed[1] = filter[2] * filter[3] * groups * (i == 2 ? 2 : 1);
    RequireEach(node.operands[i]->type.shape, Cat("the ", role), kEquals, needed, valid);
  }
  return shape;
}

StatusOr<Shape> BatchedConvShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckChannels(node, valid));
  Shape shape = node.data().type.shape;
  const Shape& filter = node.operands[1]->type.shape;
  valid.Require({"axis 2 of the filter", filter[2], kEquals, shape[0]});
  valid.Require({"axis 3 of the filter", filter[3], kEquals, shape[2]});
  shape[1] = filter[0];
  return shape;
}

StatusOr<Shape> IntegerConvShape(const Node& node, Decision& valid) {
  ASSIGN_OR_RETURN(Shape shape, ConvShape(node, valid));
  const Node& filter = *node.operands[1];
  if (!filter.is(OpKind::kConstant) || filter.value.size() == 0)
    return InvalidArgumentError("the filter must be a constant that is not empty");
  if (const int64_t depth = filter.value.size() / filter.value.shape[0]; depth > kMaxIntegerDepth) {
    return InvalidArgumentError("a sum of ", depth, " products could overflow i32; the limit is ",
                                kMaxIntegerDepth);
  }
  const Type &zero = node.operands[2]->type, each{filter.type.dtype, {shape[1], 1, 1, 1}};
  if (zero.dtype != node.data().type.dtype || zero.rank() != 0)
    return InvalidArgumentError("the zero point must be a scalar of the map's type, not ", zero);
  if (const Node& zeros = *node.operands.back();
      node.operands.size() > 3 && (!zeros.is(OpKind::kConstant) || zeros.type.dtype != each.dtype ||
                                   zeros.type.shape != each.shape))
    return InvalidArgumentError("the filter's zero points must be a constant ", each);
  return shape;
}

// What one weight multiplies: a channel of one image, under one tap.
struct Term {
  int64_t n, c, r, s;
  const float* channel;
  double weight;
};

// `add(term, sums)` adds a term to one plane of the result.
template <class Add>
void SumTerms(Evaluation& e, const Add& add) {
  const Tensor &map = e.operands[0], &filter = e.operands[1];
  const int64_t filters = filter.shape[0], depth = filter.shape[1];
  const int64_t per_group = filters / e.node.get(attr::kGroups);
  const bool batched = e.node.is(op::kBatchedConv);  // An image then has one row of the taps.
  ParallelFor(map.shape[0] * filters, e.threads, [&](int64_t plane) {
    const int64_t n = plane / filters, k = plane % filters;
    std::vector<double> sums(e.result.strides[1]);
    const float* weights = filter.as<float>() + k * filter.strides[0];
    ForEachIndex({depth, batched ? 1 : filter.shape[2], filter.shape[3]}, [&](const Ints& i) {
      const int64_t c = k / per_group * depth + i[0], r = batched ? n : i[1];
      const float weight = weights[i[0] * filter.strides[1] + r * filter.strides[2] + i[2]];
      const float* channel = map.as<float>() + n * map.strides[0] + c * map.strides[1];
      add(Term{n, c, r, i[2], channel, weight}, sums.data());
    });
    std::ranges::copy(sums, e.result.as<float>() + plane * sums.size());
  });
}

// Padding is zeros that take part, so an infinite weight gives NaN there.
void EvaluateConv(Evaluation& e) {
  const auto axes = AxesOf(e);
  SumTerms(e, [y = axes[0], x = axes[1]](Term term, double* sum) {
    for (int64_t oy = 0; oy < y.out; ++oy) {
      const int64_t iy = y.At(oy, term.r), width = y.Inside(iy) ? x.in : 0;
      for (int64_t ox = 0, ix = x.At(0, term.s); ox < x.out; ++ox, ix += x.stride) {
        *sum++ += term.weight * (ix >= 0 && ix < width ? term.channel[iy * x.in + ix] : 0);
      }
    }
  });
}

// Floats hold the differences from the zero points, and doubles their sums, exactly.
void EvaluateIntegerConv(Evaluation& e) {
  std::vector<float> differences[2];
  Evaluation plain = e;
  for (const size_t i : {0, 1}) {
    const Tensor& whole = e.operands[i];
    differences[i].resize(whole.size());
    for (size_t j = 0; j < differences[i].size(); ++j) {
      const size_t at = i == 0 ? 0 : j / whole.strides[0];
      const int64_t zero = i + 2 < e.operands.size() ? e.operands[i + 2].as<int64_t>()[at] : 0;
      differences[i][j] = static_cast<float>(whole.as<int64_t>()[j] - zero);
    }
    plain.operands[i] = {DType::kF32, whole.shape, whole.strides,
                         reinterpret_cast<std::byte*>(differences[i].data())};
  }
  EvaluateConv(plain);
}

// As above: the map is surrounded by zeros.
void EvaluateConvTranspose(Evaluation& e) {
  const auto axes = AxesOf(e);
  SumTerms(e, [y = axes[0], x = axes[1]](Term term, double* sums) {
    // The first input, on the map or off it, whose tap lands in the result.
    const auto first = [](const KnownAxis& axis, int64_t tap) {
      const int64_t at = axis.At(0, tap);
      return at >= 0 ? -(at / axis.stride) : (axis.stride - 1 - at) / axis.stride;
    };
    for (int64_t iy = first(y, term.r); y.At(iy, term.r) < y.out; ++iy) {
      double* row = sums + y.At(iy, term.r) * x.out;
      for (int64_t ix = first(x, term.s); x.At(ix, term.s) < x.out; ++ix) {
        const bool inside = y.Inside(iy) && x.Inside(ix);
        row[x.At(ix, term.s)] += term.weight * (inside ? term.channel[iy * x.in + ix] : 0);
      }
    }
  });
}

void EvaluateBatchedConv(Evaluation& e) {
  SumTerms(e, [width = e.result.shape[3]](Term term, double* sums) {
    for (int64_t i = term.s * width; i < (term.s + 1) * width; ++i)
      sums[i] += term.weight * term.channel[i];
  });
}

// Corners off the map are 0.
double Interpolate(const float* channel, const KnownAxis& y, const KnownAxis& x, float row,
                   float column) {
  if (std::isnan(row) || std::isnan(column)) return NAN;
  if (row <= -1 || row >= static_cast<float>(y.in) || column <= -1 ||
      column >= static_cast<float>(x.in))
    return 0;
  const double top = std::floor(row), left = std::floor(column);
  double value = 0;
  for (const int64_t iy : {static_cast<int64_t>(top), static_cast<int64_t>(top) + 1}) {
    for (const int64_t ix : {static_cast<int64_t>(left), static_cast<int64_t>(left) + 1}) {
      if (!y.Inside(iy) || !x.Inside(ix)) continue;
      value += (1 - std::abs(row - static_cast<double>(iy))) *
               (1 - std::abs(column - static_cast<double>(ix))) * channel[iy * x.in + ix];
    }
  }
  return value;
}

void EvaluateDeformConv(Evaluation& e) {
  const auto axes = AxesOf(e);
  const int64_t per_group = e.operands[0].shape[1] / e.node.get(attr::kOffsetGroups);
  const int64_t pixels = e.result.strides[1];
  SumTerms(e, [&, y = axes[0], x = axes[1]](Term term, double* sums) {
    const int64_t tap = (term.c / per_group * y.taps + term.r) * x.taps + term.s;
    const auto plane = [&](int operand, int64_t c) {
      return e.operands[operand].as<float>() + term.n * e.operands[operand].strides[0] + c * pixels;
    };
    for (int64_t i = 0; i < pixels; ++i) {
      const float row = static_cast<float>(y.At(i / x.out, term.r)) + plane(2, 2 * tap)[i];
      const float column = static_cast<float>(x.At(i % x.out, term.s)) + plane(2, 2 * tap + 1)[i];
      const double mask = e.operands.size() > 3 ? plane(3, tap)[i] : 1;
      sums[i] += term.weight * (mask * Interpolate(term.channel, y, x, row, column));
    }
  });
}

std::vector<AttributeDef> WithFilter(std::vector<AttributeDef> own) {
  own.insert(own.begin(), {{attr::kGroups, 1}, {attr::kTf32, false}});
  return WithWindow(std::move(own));
}

}  // namespace

std::vector<OpDef> ConvOps() {
  constexpr int kTraits = kConvolves | kMultiplies;
  return {
      {op::kConv, OpKind::kAnchor, "map, filter",
       "2-D. `tf32` lets fp32 operands round to 10 mantissa bits", WithFilter({}), ConvShape,
       EvaluateConv, kTraits | kAllowsPrologue},
      {op::kConvTranspose, OpKind::kAnchor, "map, filter",
       "2-D. The filter is KCRS as for `conv`, which is not the order that ONNX and PyTorch store",
       WithFilter({{attr::kOutputPadding, Ints{0, 0}}}), ConvTransposeShape, EvaluateConvTranspose,
       kTraits},
      {op::kDeformConv, OpKind::kAnchor, "map, filter, offsets, [mask]",
       "2-D, as in torchvision. Each tap of each offset group has a row offset and then a column "
       "offset",
       WithFilter({{attr::kOffsetGroups, 1}}), DeformConvShape, EvaluateDeformConv, kTraits},
      {op::kBatchedConv,
       OpKind::kAnchor,
       "map, filter",
       "A 1x1 conv in which row `y` of image `n` uses its own filter, `filter[:, :, n, y]`. A "
       "batched matrix product runs as this op",
       {{attr::kGroups, 1}, {attr::kTf32, false}},
       BatchedConvShape,
       EvaluateBatchedConv,
       kTraits},
      {.name = op::kIntegerConv,
       .kind = OpKind::kAnchor,
       .operands = "map, filter, zero, [filter_zeros]",
       .summary =
           Cat("A `conv` of `map - zero` and `filter - filter_zeros`, which are i8 or u8. "
               "Padding is `zero`, a scalar. The filter is a constant, and so are its zero "
               "points, one a filter. A sum of up to ",
               kMaxIntegerDepth,
               " products is exact in i32, and is then rounded to f32. `tf32` has no effect"),
       .attributes = WithFilter({}),
       .shape = IntegerConvShape,
       .evaluate = EvaluateIntegerConv,
       .traits = kTraits,
       .result = DType::kF32},
  };
}

}  // namespace detfuse
