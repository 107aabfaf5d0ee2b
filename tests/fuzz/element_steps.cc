// Pointwise ops, views and samplers.
#include "ops/samplers.h"
#include "tests/fuzz/maker.h"

namespace detfuse {
namespace {

Node* Transpose(Maker& make, Node* x, const Ints& perm) {
  return make.Add(op::kTranspose, {x}, {{attr::kPerm, perm}});
}

template <class Enum>
Enum AnyWord(Maker& make, const AttributeId<Enum>& attribute) {
  return attribute.words[make.Below(attribute.words.size())].value;
}

Node* Quantize(Maker& make, Node* x) {
  const bool is_signed = make.OneIn(2);
  const DType type = is_signed ? DType::kI8 : DType::kU8;
  Node* scale = make.OneIn(2) ? make.Scalar(0x1p-5)
                              : make.Constant({Maker::Fixed(x->type.shape[1]), 1, 1}, 0.01, 0.05,
                                              DType::kF32);
  Node* zero = make.Scalar(is_signed ? 0 : 128, type);
  Node* stored = make.Add(
      op::kQuantize,
      {x, scale, zero, make.Scalar(is_signed ? -128 : 0), make.Scalar(is_signed ? 127 : 255)}, {},
      type);
  if (make.OneIn(3)) make.Expose(stored);
  return make.Add(op::kDequantize, {stored, scale, zero}, {}, x->type.dtype);
}

}  // namespace

Node* PointwiseStep(Maker& make, Node* x) {
  const auto any = [&](const std::vector<OpId>& ops) { return make.Pick<OpId>(ops); };
  const std::optional<DType> type = make.OneIn(30) ? std::optional(make.FloatType()) : std::nullopt;
  switch (make.Below(17)) {
    case 0: {
      const int64_t length = make.Value(x->type.shape[1]);
      return make.Add(op::kBiasAdd, {x, make.OneIn(3) ? make.Input({make.Extent(length)})
                                                      : make.Constant({length}, -1, 1)});
    }
    case 1:
    case 2:
    case 3: {
      std::vector<Node*> operands = {x, make.Side(*x)};
      if (make.OneIn(4)) std::swap(operands[0], operands[1]);
      return make.Add(any({op::kAdd, op::kSub, op::kMul, op::kPrelu, op::kMin, op::kMax}), operands,
                      {}, type);
    }
    case 4:
      return make.Add(op::kDiv, {x, make.Side(*x, !make.wild())});
    case 5: {
      Node* side = make.Side(*x);
      Node* test = make.Add(any({op::kLess, op::kLessEqual, op::kEqual}),
                            {x, make.OneIn(2) ? side : make.Scalar(0)});
      if (make.OneIn(4)) make.Expose(test);
      return make.Add(op::kWhere, {test, x, side});
    }
    case 6:
      if (make.OneIn(2)) return make.Add(op::kClip, {x, make.Scalar(-0.5), make.Side(*x)});
      return make.Add(op::kHardSigmoid, {x, make.Scalar(0.2), make.Scalar(0.5)});
    case 7:
      if (!make.wild()) x = make.Add(op::kAdd, {make.Add(op::kAbs, {x}), make.Scalar(0.25)});
      return make.Add(any({op::kLog, op::kLog2, op::kSqrt}), {x});
    case 8:
      if (make.OneIn(2))
        return make.Add(op::kExp, {make.wild() ? x : make.Add(op::kMin, {x, make.Scalar(2)})});
      return make.Add(any({op::kFloor, op::kCeil, op::kRound}),
                      {make.Add(op::kMul, {x, make.Scalar(2)})});
    case 9:
      return make.OneIn(2) ? Quantize(make, x)
                           : make.Add(any({op::kCast, op::kCopy}), {x}, {}, make.FloatType());
    case 10: {  // The ops that C++ has no handle for, so that a new activation is drawn too.
      std::vector<OpId> activations = {OpId("elu")};
      for (const auto& [name, op] : Ops()) {
        if (op.traits & kActivates) activations.emplace_back(name);
      }
      const OpId op = any(activations);
      std::vector<Node*> operands = {x};
      if (Op(op).operands.least == 2) operands.push_back(make.Scalar(0.5));
      return make.Add(op, operands, {}, type);
    }
    case 11:
      if (make.OneIn(2)) return make.Add(any({OpId("sin"), OpId("cos"), OpId("sign")}), {x});
      if (make.OneIn(2)) return make.Add(OpId("fmod"), {x, make.Scalar(0.75)});
      if (!make.wild()) x = make.Add(op::kAdd, {make.Add(op::kAbs, {x}), make.Scalar(0.25)});
      return make.Add(OpId("pow"), {x, make.Scalar(make.Pick<float>({-1, 0.3, 1.5}))});
    case 12: {  // A grid over some of the last axes.
      Shape shape(x->type.shape.begin() + make.Below(x->type.rank() + 1), x->type.shape.end()),
          steps;
      for (Dim& extent : shape) {
        steps.push_back(make.Pick<Dim>({0, 1, -1, Min(extent, 2)}));
        if (make.OneIn(3)) extent = 1;
      }
      Node* grid = make.Add(
          op::kExtents, {},
          {{attr::kValues, Shape{make.Below(3)}}, {attr::kShape, shape}, {attr::kSteps, steps}},
          DType::kF32);
      return make.Add(op::kAdd, {x, make.Add(op::kMul, {grid, make.Scalar(0x1p-5)})});
    }
    default:
      return make.Add(
          any({op::kRelu, op::kRelu, op::kSigmoid, op::kTanh, op::kHardSwish, op::kAbs, op::kNeg}),
          {x}, {}, type);
  }
}

Node* IntegerStep(Maker& make, Node* x) {
  const auto type = make.Pick<DType>({DType::kI32, DType::kI64, DType::kI8, DType::kU8});
  const Shape& shape = x->type.shape;
  Node* value = make.OneIn(2) ? make.Input(shape, type, {.scale = 100})
                              : make.Cast(make.Add(op::kMul, {x, make.Scalar(8)}), type);
  for (int64_t count = 1 + make.Below(3); count > 0; --count) {
    Node* other = make.OneIn(4)
                      ? make.Add(op::kExtents, {},
                                 {{attr::kValues, Shape{shape[2] + 1}}, {attr::kShape, Shape{1}}})
                  : make.OneIn(2) ? make.Input({shape[3]}, type, {.scale = 4})
                                  : make.Constant({make.Value(shape[1]), 1, 1}, -3, 4, DType::kI32);
    const auto op = make.Pick(
        {op::kAdd, op::kSub, op::kMul, op::kDiv, op::kMod, op::kMin, op::kMax, op::kNeg, op::kAbs});
    value = Op(op).operands.least == 1 ? make.Add(op, {value}) : make.Add(op, {value, other});
    if (make.OneIn(6))
      value = make.OneIn(2) ? SampleStep(make, value) : Transpose(make, value, {0, 1, 3, 2});
  }
  if (make.OneIn(2)) make.Expose(value);
  if (make.OneIn(3))
    return make.Add(op::kWhere, {make.OneIn(2) ? make.Cast(value, DType::kBool)
                                               : make.Input(shape, DType::kBool, {.scale = 2}),
                                 x, make.Side(*x)});
  return make.Add(
      op::kMul, {make.Cast(make.Add(op::kMod, {value, make.Scalar(7, DType::kI32)}), x->type.dtype),
                 make.Scalar(0.25)});
}

Node* JoinStep(Maker& make, Node* x) {
  if (make.OneIn(40)) {  // More than one kernel takes.
    const bool tensors = make.OneIn(2);
    for (int i = 0; i < (tensors ? 34 : 130); ++i)
      x = tensors ? make.Add(op::kAdd,
                             {x, make.Constant({make.Value(x->type.shape[1]), 1, 1}, -0.1, 0.1)})
                  : make.Add(op::kNeg, {x});
    return x;
  }
  if (make.OneIn(6))
    return make.Add(op::kAdd, {make.Add(op::kTanh, {x}), make.Add(op::kTanh, {x})});
  if (make.OneIn(6))
    return make.Add(op::kSub, {x, make.OneIn(2) ? PoolStep(make, x) : ConvStep(make, x)});
  return make.Add(make.Pick({op::kAdd, op::kAdd, op::kSub, op::kMul}), {make.AnyMap(), x});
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
        make.Expose(PointwiseStep(make, make.Add(op::kConcat, {rows, PointwiseStep(make, rows)})));
      }
      return make.Reshape(x, make.Pick<Shape>({{shape[0], shape[1], shape[2] * shape[3], 1},
                                               {shape[0], shape[1] * shape[2], 1, shape[3]},
                                               {1, shape[0] * shape[1], shape[2], shape[3]},
                                               {shape[0], shape[1], shape[3], shape[2]}}));
    case 5: {
      const int64_t axis = make.Below(4);
      return make.Add(op::kExpand, {make.OneIn(2) ? x : make.Slice(x, axis, 0, 1)},
                      {{attr::kShape, make.AnyMap()->type.shape}});
    }
    default: {
      std::vector<Node*> pieces = {make.AnyMap(), x};
      if (make.OneIn(2)) pieces.push_back(PointwiseStep(make, x));
      return make.Add(op::kConcat, pieces, {{attr::kAxis, make.Pick({0, 1, 1, 1, 2, 3})}});
    }
  }
}

Node* SampleStep(Maker& make, Node* x) {
  const Shape from = x->type.shape;
  if (make.OneIn(8)) {
    const int64_t channels = Maker::Fixed(from[1]), first = make.Below(channels + 1);
    return make.Add(op::kTakeChannels, {x},
                    {{attr::kRange, Ints{first, first + make.Below(channels - first + 1)}}});
  }
  if (make.OneIn(3)) {
    return make.Add(
        op::kPad, {x},
        {{attr::kBefore,
          Shape{make.Below(8) / 7, make.Below(4) / 3, make.Below(2), make.Below(4) - 1}},
         {attr::kAfter, Shape{0, make.Below(4) / 3, make.Below(4) - 1, make.Pick({0, 1, 9})}},
         {attr::kPadMode, AnyWord(make, attr::kPadMode)},
         {attr::kValue, make.Pick<float>({0, 0, -1.5})}});
  }
  Node* like = make.AnyMap();
  Attributes attributes = {{attr::kResizeMode, make.OneIn(3) ? sampling::Rule::kLinear
                                                             : AnyWord(make, attr::kResizeMode)},
                           {attr::kCoordinates, AnyWord(make, attr::kCoordinates)}};
  attributes.Set(attr::kExact, make.OneIn(2));
  Shape shape = {from[0], from[1], like->type.shape[2], like->type.shape[3]};
  if (make.OneIn(2)) {
    const int64_t halves = make.Pick({1, 3, 4, 4});
    shape = {from[0], from[1], from[2] * halves / 2, from[3] * 2};
    if (make.OneIn(2)) attributes.Set(attr::kScales, Numbers{1, 1, halves / 2.0f, 2});
  } else if (!attributes.get(attr::kExact) && make.OneIn(2)) {
    const auto real = [](const Dim& extent) {
      return InFloats(dim::Function::kF32, {Max(extent, 1)});
    };
    Shape bits(2, dim::BitsOf(1));
    for (const int axis : {2, 3})
      bits.push_back(InFloats(dim::Function::kF32Div, {real(shape[axis]), real(from[axis])}));
    attributes.Set(attr::kScaleBits, bits);
  }
  attributes.Set(attr::kShape, shape);
  if (make.OneIn(4)) {
    attributes.Set(attr::kBefore, Shape{0, make.Below(4) / 3, make.Below(3), make.Below(4) - 1});
    attributes.Set(attr::kAfter, Shape{0, 0, make.Below(3), make.Pick({0, 1, 9})});
    attributes.Set(attr::kValue, make.Pick<float>({0, -1.5}));
    return make.Add(op::kResize, {x}, attributes);
  }
  Node* resized = make.Add(op::kResize, {x}, attributes);
  return shape == like->type.shape ? make.Add(op::kAdd, {like, resized}) : resized;
}

}  // namespace detfuse
