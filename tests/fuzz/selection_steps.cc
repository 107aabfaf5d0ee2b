// The ops that choose by value, and maps whose extents are their counts.
#include "ops/indexing.h"
#include "ops/selection.h"
#include "tests/fuzz/maker.h"

namespace detfuse {
namespace {

// Mostly an input, since what a device computes may break a tie the other way.
Node* Scores(Maker& make, const Shape& shape, bool floats = false) {
  if (!floats && make.OneIn(3)) {
    const auto type =
        make.Pick<DType>({DType::kI64, DType::kI32, DType::kI8, DType::kU8, DType::kBool});
    return make.Input(shape, type, {.scale = make.Pick<float>({2, 100})});
  }
  Node* scores = make.Input(shape, make.OneIn(3) ? make.FloatType() : DType::kF32);
  return make.OneIn(4) ? make.Add(make.Pick({op::kRelu, op::kNeg}), {scores}) : scores;
}

// For any other extent an input gets a symbol of its own, which another call may make larger.
bool SuitsInput(const Dim& extent) { return extent.constant() || extent.symbol(); }

Node* Rank(Maker& make, Node* scores, int64_t axis) {
  Attributes attributes = {{attr::kAxis, axis}, {attr::kLargest, !make.OneIn(3)}};
  if (make.OneIn(2)) {
    attributes.Set(attr::kLast, make.OneIn(3));
    attributes.Set(attr::kSkipsNan, make.OneIn(2));
    return make.Add(op::kArgMax, {scores}, attributes);
  }
  const Dim& length = scores->type.shape[axis];
  attributes.Set(attr::kCount, make.OneIn(4) ? length : Min(length, make.Pick({1, 2, 3, 9, 300})));
  return make.Add(op::kTopK, {scores}, attributes);
}

Node* NonZero(Maker& make, Node* x) {
  if (IsFloat(x->type.dtype) && !make.OneIn(4)) x = make.Add(op::kLess, {x, make.Scalar(0.25)});
  return make.Add(op::kNonZero, {x}, {{attr::kCount, make.NewCount()}});
}

Node* Nms(Maker& make, Node* boxes, Node* scores) {
  const auto number = [&](const Numbers& choices) {
    return make.OneIn(4) ? make.Input({}, DType::kF32) : make.Scalar(make.Pick<float>(choices));
  };
  std::vector<Node*> operands = {boxes, scores, number({0, 0.25, 0.5, 0.7, 1})};
  if (make.OneIn(2)) operands.push_back(number({-0.5, 0, 0.25}));
  if (make.OneIn(5)) operands.push_back(make.Input({}, DType::kI64, {.scale = 6}));
  using enum selection::BoxFormat;
  return make.Add(op::kNms, operands,
                  {{attr::kCount, make.NewCount()},
                   {attr::kLimit, make.Pick({1, 3, 40, kMaxExtent, kMaxExtent})},
                   {attr::kBoxes, make.Pick({kCorners, kOrdered, kCentres})}});
}

Node* Boxes(Maker& make, const Shape& shape) {
  return make.Input(shape, make.OneIn(6) ? make.FloatType() : DType::kF32, {Filling::kBoxes});
}

Node* Nms(Maker& make, const Dim& length) {
  const Dim images = make.OneIn(3) ? make.Extent(2) : 1;
  const Dim classes = make.OneIn(3) ? make.Extent(make.Pick({2, 3})) : 1;
  Node* boxes = Boxes(make, {images, length, 4});
  return Nms(make, boxes, Scores(make, {images, classes, length}, true));
}

Node* LastColumn(Maker& make, Node* rows) {
  const Shape& shape = rows->type.shape;
  return make.Reshape(make.Slice(rows, 1, shape[1] - 1, 1), {shape[0]});
}

// The slices of `x` along an axis that a vector names.
Node* Take(Maker& make, Node* x, Node* positions, int64_t axis) {
  Shape shape(x->type.rank(), 1);
  shape[axis] = positions->type.shape[0];
  return make.Add(op::kGather, {x, make.Reshape(positions, shape)}, {{attr::kAxis, axis}});
}

// As a detector ends: a threshold, and then a selection among what is left.
Node* AfterThreshold(Maker& make, const Dim& length) {
  Node* scores = Scores(make, {length}, true);
  Node* passed = LastColumn(make, NonZero(make, scores));
  const Dim count = passed->type.shape[0];
  Node* left = Take(make, scores, passed, 0);
  Node* chosen = nullptr;
  if (make.OneIn(2)) {
    chosen = make.Add(op::kTopK, {left}, {{attr::kCount, Min(count, 1 + make.Below(4))}});
  } else {
    Node* boxes = make.Reshape(Take(make, Boxes(make, {length, 4}), passed, 0), {1, count, 4});
    chosen = LastColumn(make, Nms(make, boxes, make.Reshape(left, {1, 1, count})));
  }
  return Take(make, passed, chosen, 0);
}

Node* Positions(Maker& make, const Dim& length) {
  switch (make.Below(3)) {
    case 0:
      return LastColumn(make, NonZero(make, Scores(make, {length})));
    case 1:
      return AfterThreshold(make, length);
    default:
      return LastColumn(make, Nms(make, length));
  }
}

}  // namespace

Node* RankStep(Maker& make, Node* x) {
  if (make.OneIn(3)) {  // Longer than a block or a vector.
    Shape shape = {make.Extent(make.Pick({1, 3, 5})), make.Extent(make.Pick({17, 80, 600, 2500}))};
    if (make.OneIn(2)) std::swap(shape[0], shape[1]);
    Node* ranked = Rank(make, Scores(make, shape), make.Below(2));
    make.Expose(make.OneIn(3) ? make.Add(op::kNeg, {ranked}) : ranked);
  }
  const int64_t axis = make.Below(4);
  const bool own = make.OneIn(3) || !SuitsInput(x->type.shape[axis]);
  Node* ranked = Rank(make, own ? x : Scores(make, x->type.shape), axis);
  if (make.OneIn(3)) make.Expose(ranked);
  // The index that an empty axis gives is out of range.
  if (ranked->is(op::kArgMax) && x->type.shape[axis].constant().value_or(0) == 0)
    return make.Add(op::kMul, {make.Cast(ranked, x->type.dtype), make.Scalar(0.125)});
  return make.Add(op::kGather, {x, ranked}, {{attr::kAxis, axis}});
}

Node* CountStep(Maker& make, Node* x) {
  if (make.OneIn(4)) {
    Node* rows = make.OneIn(2) ? Nms(make, make.Extent(make.Pick({33, 100, 600})))
                 : make.OneIn(2)
                     ? NonZero(make, Scores(make, x->type.shape))
                     : NonZero(make, Scores(make, {make.Extent(make.Pick({600, 4097, 9000}))}));
    if (make.OneIn(3)) rows = make.Add(op::kTranspose, {rows}, {{attr::kPerm, Ints{1, 0}}});
    make.Expose(make.OneIn(4) ? make.Reshape(rows, {Product(rows->type.shape)}) : rows);
  }
  const int64_t axis = make.Pick({0, 0, 0, 2, 3});
  const Dim& length = x->type.shape[axis];
  if (!SuitsInput(length)) throw Misfit();
  Node* positions = Positions(make, length);
  if (make.OneIn(3))
    positions = make.Slice(positions, 0, 0, Min(positions->type.shape[0], 1 + make.Below(3)));
  if (make.OneIn(4)) make.Expose(positions);
  return Take(make, x, positions, axis);
}

}  // namespace detfuse
