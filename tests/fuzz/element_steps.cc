// Pointwise ops, views and samplers.
#include "ops/ops.h"
#include "tests/fuzz/maker.h"

namespace detfuse {
namespace {

Node* Transpose(Maker& make, Node* x, const Ints& perm) {
  return make.Add("transpose", {x}, {{"perm", perm}});
}

std::string AnyWord(Maker& make, std::string_view op, const std::string& attribute) {
  return make.Pick<std::string>(
      std::ranges::find(Op(op).attributes, attribute, &AttributeDef::name)->words);
}

Node* Quantize(Maker& make, Node* x) {
  const bool is_signed = make.OneIn(2);
  const DType type = is_signed ? DType::kI8 : DType::kU8;
  Node* scale = make.OneIn(2) ? make.Scalar(0x1p-5)
                              : make.Constant({Maker::Fixed(x->type.shape[1]), 1, 1}, 0.01, 0.05,
                                              DType::kF32);
  Node* zero = make.Scalar(is_signed ? 0 : 128, type);
  Node* stored = make.Add(
      "quantize",
      {x, scale, zero, make.Scalar(is_signed ? -128 : 0), make.Scalar(is_signed ? 127 : 255)}, {},
      type);
  if (make.OneIn(3)) make.Expose(stored);
  return make.Add("dequantize", {stored, scale, zero}, {}, x->type.dtype);
}

}  // namespace

Node* PointwiseStep(Maker& make, Node* x) {
  const auto any = [&](const std::vector<std::string>& ops) { return make.Pick<std::string>(ops); };
  const std::optional<DType> type = make.OneIn(30) ? std::optional(make.FloatType()) : std::nullopt;
  switch (make.Below(14)) {
    case 0: {
      const int64_t length = make.Value(x->type.shape[1]);
      return make.Add("bias_add", {x, make.OneIn(3) ? make.Input({make.Extent(length)})
                                                    : make.Constant({length}, -1, 1)});
    }
    case 1:
    case 2:
    case 3: {
      std::vector<Node*> operands = {x, make.Side(*x)};
      if (make.OneIn(4)) std::swap(operands[0], operands[1]);
      return make.Add(any({"add", "sub", "mul", "prelu", "min", "max"}), operands, {}, type);
    }
    case 4:
      return make.Add("div", {x, make.Side(*x, !make.wild())});
    case 5: {
      Node* side = make.Side(*x);
      Node* test = make.Add(any({"less", "less_equal", "equal"}),
                            {x, make.OneIn(2) ? side : make.Scalar(0)});
      if (make.OneIn(4)) make.Expose(test);
      return make.Add("where", {test, x, side});
    }
    case 6:
      if (make.OneIn(2)) return make.Add("clip", {x, make.Scalar(-0.5), make.Side(*x)});
      return make.Add("hard_sigmoid", {x, make.Scalar(0.2), make.Scalar(0.5)});
    case 7:
      if (!make.wild()) x = make.Add("add", {make.Add("abs", {x}), make.Scalar(0.25)});
      return make.Add(any({"log", "log2", "sqrt"}), {x});
    case 8:
      if (make.OneIn(2))
        return make.Add("exp", {make.wild() ? x : make.Add("min", {x, make.Scalar(2)})});
      return make.Add(any({"floor", "ceil", "round"}), {make.Add("mul", {x, make.Scalar(2)})});
    case 9:
      return make.OneIn(2) ? Quantize(make, x)
                           : make.Add(any({"cast", "copy"}), {x}, {}, make.FloatType());
    default:
      return make.Add(any({"relu", "relu", "sigmoid", "tanh", "hard_swish", "abs", "neg"}), {x}, {},
                      type);
  }
}

Node* IntegerStep(Maker& make, Node* x) {
  const auto type = make.Pick<DType>({DType::kI32, DType::kI64, DType::kI8, DType::kU8});
  const Shape& shape = x->type.shape;
  Node* value = make.OneIn(2) ? make.Input(shape, type, {.scale = 100})
                              : make.Cast(make.Add("mul", {x, make.Scalar(8)}), type);
  for (int64_t count = 1 + make.Below(3); count > 0; --count) {
    Node* other = make.OneIn(4)   ? make.Add("extents", {},
                                             {{"values", Shape{shape[2] + 1}}, {"shape", Shape{1}}})
                  : make.OneIn(2) ? make.Input({shape[3]}, type, {.scale = 4})
                                  : make.Constant({make.Value(shape[1]), 1, 1}, -3, 4, DType::kI32);
    const auto op =
        make.Pick<std::string>({"add", "sub", "mul", "div", "mod", "min", "max", "neg", "abs"});
    value = Op(op).min_operands == 1 ? make.Add(op, {value}) : make.Add(op, {value, other});
    if (make.OneIn(6))
      value = make.OneIn(2) ? SampleStep(make, value) : Transpose(make, value, {0, 1, 3, 2});
  }
  if (make.OneIn(2)) make.Expose(value);
  if (make.OneIn(3))
    return make.Add("where", {make.OneIn(2) ? make.Cast(value, DType::kBool)
                                            : make.Input(shape, DType::kBool, {.scale = 2}),
                              x, make.Side(*x)});
  return make.Add("mul",
                  {make.Cast(make.Add("mod", {value, make.Scalar(7, DType::kI32)}), x->type.dtype),
                   make.Scalar(0.25)});
}

Node* JoinStep(Maker& make, Node* x) {
  if (make.OneIn(40)) {  // More than one kernel takes.
    const bool tensors = make.OneIn(2);
    for (int i = 0; i < (tensors ? 34 : 130); ++i)
      x = tensors
              ? make.Add("add", {x, make.Constant({make.Value(x->type.shape[1]), 1, 1}, -0.1, 0.1)})
              : make.Add("neg", {x});
    return x;
  }
  if (make.OneIn(6)) return make.Add("add", {make.Add("tanh", {x}), make.Add("tanh", {x})});
  if (make.OneIn(6))
    return make.Add("sub", {x, make.OneIn(2) ? PoolStep(make, x) : ConvStep(make, x)});
  return make.Add(make.Pick<std::string>({"add", "add", "sub", "mul"}), {make.AnyMap(), x});
}

Node* ViewStep(Maker& make, Node* x) {
  const Shape shape = x->type.shape;
  switch (make.Below(9)) {
    case 0:
      return Transpose(
          make, x,
          make.Pick<Ints>({{0, 1, 3, 2}, {0, 2, 3, 1}, {0, 3, 1, 2}, {1, 0, 2, 3}, {3, 2, 1, 0}}));
    case 1:
    case 2: {
      const int64_t axis = make.Below(4), step = make.Pick({1, 1, 1, 2, 3, -1, -2}),
                    skipped = make.Pick({0, 1, 2, 4, 8});
      return make.Slice(x, axis, step < 0 ? shape[axis] - 1 : skipped,
                        (shape[axis] - skipped) / std::abs(step), step);
    }
    case 3: {  // A shuffle of channels, or of channels into pixels.
      if (make.OneIn(2)) {
        Node* split = make.Reshape(x, {shape[0], 2, shape[1] / 2, shape[2], shape[3]});
        return make.Reshape(PointwiseStep(make, Transpose(make, split, {0, 2, 1, 3, 4})), shape);
      }
      Node* split = make.Reshape(x, {shape[0], shape[1] / 4, 2, 2, shape[2], shape[3]});
      return make.Reshape(Transpose(make, split, {0, 1, 4, 2, 5, 3}),
                          {shape[0], shape[1] / 4, shape[2] * 2, shape[3] * 2});
    }
    case 4:
      if (make.OneIn(3)) {  // As a head hands over its scores.
        Node* rows = make.Reshape(Transpose(make, x, {0, 2, 3, 1}),
                                  {shape[0], shape[2] * shape[3], shape[1]});
        make.Expose(PointwiseStep(make, make.Add("concat", {rows, PointwiseStep(make, rows)})));
      }
      return make.Reshape(x, make.Pick<Shape>({{shape[0], shape[1], shape[2] * shape[3], 1},
                                               {shape[0], shape[1] * shape[2], 1, shape[3]},
                                               {1, shape[0] * shape[1], shape[2], shape[3]},
                                               {shape[0], shape[1], shape[3], shape[2]}}));
    case 5: {
      const int64_t axis = make.Below(4);
      return make.Add("expand", {make.OneIn(2) ? x : make.Slice(x, axis, 0, 1)},
                      {{"shape", make.AnyMap()->type.shape}});
    }
    default: {
      std::vector<Node*> pieces = {make.AnyMap(), x};
      if (make.OneIn(2)) pieces.push_back(PointwiseStep(make, x));
      return make.Add("concat", pieces, {{"axis", make.Pick({0, 1, 1, 1, 2, 3})}});
    }
  }
}

Node* SampleStep(Maker& make, Node* x) {
  const Shape from = x->type.shape;
  if (make.OneIn(8)) {
    const int64_t channels = Maker::Fixed(from[1]), first = make.Below(channels + 1);
    return make.Add("take_channels", {x},
                    {{"range", Ints{first, first + make.Below(channels - first + 1)}}});
  }
  if (make.OneIn(3)) {
    return make.Add(
        "pad", {x},
        {{"before", Shape{make.Below(8) / 7, make.Below(4) / 3, make.Below(2), make.Below(4) - 1}},
         {"after", Shape{0, make.Below(4) / 3, make.Below(4) - 1, make.Pick({0, 1, 9})}},
         {"mode", AnyWord(make, "pad", "mode")},
         {"value", make.Pick<float>({0, 0, -1.5})}});
  }
  Node* like = make.AnyMap();
  Attributes attributes = {{"mode", make.OneIn(3) ? "linear" : AnyWord(make, "resize", "mode")},
                           {"coordinates", AnyWord(make, "resize", "coordinates")}};
  attributes["exact"] = make.OneIn(2);
  Shape shape = {from[0], from[1], like->type.shape[2], like->type.shape[3]};
  if (make.OneIn(2)) {
    const int64_t halves = make.Pick({1, 3, 4, 4});
    shape = {from[0], from[1], from[2] * halves / 2, from[3] * 2};
    if (make.OneIn(2)) attributes["scales"] = Numbers{1, 1, halves / 2.0f, 2};
  }
  attributes["shape"] = shape;
  Node* resized = make.Add("resize", {x}, attributes);
  return shape == like->type.shape ? make.Add("add", {like, resized}) : resized;
}

}  // namespace detfuse
