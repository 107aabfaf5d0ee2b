// RoIAlign and RoIPool, with each form of boxes and of pyramid. Boxes lie in an image of about
// 32x32, and the levels part at sides of 10 and 20.
#include <cmath>

#include "ops/roi_align.h"
#include "tests/fuzz/maker.h"

namespace detfuse {
namespace {

using enum LevelRule;
using enum roi::Mode;

constexpr DType kF32 = DType::kF32;

Filling FillingOf(int64_t length) {
  return {length == 4 ? Filling::kBoxes : Filling::kRotatedBoxes};
}

// Boxes of this length, which may follow a column of images.
Node* BoxList(Maker& make, int64_t length, bool indexed = false) {
  return make.Input({make.Extent(make.Pick({1, 2, 3, 5})), length + indexed},
                    make.OneIn(12) ? DType::kF16 : kF32, FillingOf(length));
}

Node* Images(Maker& make, const Node& boxes) {
  const auto type = make.Pick<DType>({DType::kI64, DType::kI64, DType::kI32, kF32});
  Node* images = make.Input({boxes.type.shape[0]}, type, {Filling::kImages});
  return type != DType::kI64 && make.OneIn(2) ? make.Cast(images, DType::kI64) : images;
}

// The boxes, and then their images.
std::vector<Node*> Boxes(Maker& make, int64_t length) {
  Node* boxes = nullptr;
  if (make.OneIn(6)) {  // As torchvision has them.
    Node* rois = BoxList(make, length, true);
    Node* images = make.Reshape(make.Slice(rois, 1, 0, 1), {rois->type.shape[0]});
    return {make.Slice(rois, 1, 1, length), make.Cast(images, DType::kI64)};
  }
  boxes = BoxList(make, length);
  if (make.OneIn(5))
    boxes = make.Add(op::kConcat, {boxes, BoxList(make, length)}, {{attr::kAxis, 0}});
  if (make.OneIn(6)) {  // Decoded.
    Node* deltas = make.Input(boxes->type.shape, kF32);
    boxes = make.Add(op::kAdd,
                     {make.Add(op::kMul, {deltas, make.Constant({length}, 1, 3, kF32)}), boxes});
    if (make.OneIn(2)) make.Expose(boxes);
  }
  return {boxes, Images(make, *boxes)};
}

Node* AnotherLevel(Maker& make, const Node& first) {
  const Shape& shape = first.type.shape;
  return make.Input(
      {shape[0], shape[1], make.Extent(1 + make.Below(5)), make.Extent(1 + make.Below(5))},
      make.OneIn(10) ? make.FloatType() : first.type.dtype);
}

void AddLevels(Maker& make, std::vector<Node*>& operands, Attributes& attributes) {
  const int64_t count = make.OneIn(25) ? 17 : 2 + make.Below(2);
  Numbers scales = {0.5}, areas;
  for (int level = 1; level < count; ++level) {
    operands.push_back(level > 2 ? operands.back() : AnotherLevel(make, *operands[2]));
    scales.push_back(0.5f / (level + 1));
    areas.push_back(100 * level * level);
  }
  attributes.Set(attr::kScale, 1.0f);
  attributes.Set(attr::kScales, scales);
  const auto rule = make.Pick({kAreas, kTorchvision, kDetectron2, kMmdet});
  attributes.Set(attr::kLevels, rule);
  if (make.OneIn(4)) attributes.Set(attr::kNegativeArea, NegativeArea::kFirstMap);
  if (rule == kAreas) attributes.Set(attr::kAreas, areas);
  if (rule == kMmdet) attributes.Set(attr::kFinestSize, 5.0f);
  if (rule == kAreas || rule == kMmdet) return;
  attributes.Set(attr::kCanonicalSize, 20.0f);
  attributes.Set(attr::kLevelRange, Ints{2, 1 + count});
}

// A pooler as exporters spell it, and now and then with a `flaw` that keeps its levels apart.
Node* SpelledPyramid(Maker& make, Node* x, int64_t length, Attributes attributes) {
  const int64_t flaw = make.Below(12);
  const bool clamps = make.OneIn(4);
  const auto list = [&](const Dim& count) {
    return make.Input({count, length}, kF32, FillingOf(length));
  };
  Node* boxes = list(make.Extent(3));
  Node* images = Images(make, *boxes);
  const Dim count = boxes->type.shape[0];
  const auto level = [&] {
    const auto side = [&](int axis) {
      Node* far = make.Slice(boxes, 1, axis + 2, 1);
      return length == 4 ? make.Add(op::kSub, {far, make.Slice(boxes, 1, axis, 1)}) : far;
    };
    Node* width = side(0);
    Node* area = make.Add(flaw == 0 ? op::kAdd : op::kMul, {width, side(1)});
    Node* size = make.Add(op::kSqrt, {clamps ? make.Add(op::kRelu, {area}) : area});
    return make.Add(op::kFloor, {make.Add(op::kMin, {make.Add(op::kDiv, {size, make.Scalar(10)}),
                                                     make.Scalar(flaw == 1 ? 2 : 1)})});
  };
  // One pooler needs maps of one batch, and no input can have an expression for an extent.
  const Dim& batch = x->type.shape[0];
  Node* other = batch.constant() || batch.symbol() ? AnotherLevel(make, *x) : x;
  Node *first_level = level(), *result = make.Scalar(make.OneIn(4) ? 3 : 0, x->type.dtype);
  for (const int id : {0, 1}) {
    attributes.Set(attr::kScale, std::ldexp(0.5f, -id));
    if (id == 1 && flaw == 2) attributes.Set(attr::kNegativeArea, NegativeArea::kFirstMap);
    Node* pooled = make.Add(
        op::kRoiAlign, {id == 1 && flaw == 3 ? list(count) : boxes, images, id == 0 ? x : other},
        attributes);
    Node* chosen = make.Add(flaw == 4 ? op::kLessEqual : op::kEqual,
                            {id == 1 && flaw == 5 ? level() : first_level, make.Scalar(id)});
    result = make.Add(op::kWhere, {make.Reshape(chosen, {count, 1, 1, 1}), pooled, result});
  }
  return result;
}

}  // namespace

Node* RoiStep(Maker& make, Node* x) {
  Attributes attributes = {{attr::kSize, Ints{make.Pick({1, 2, 3, 7}),
                                              make.OneIn(25) ? 65 : make.Pick({1, 2, 3, 4, 7})}},
                           {attr::kScale, make.Pick<float>({0.25, 0.5, 0.3})}};
  const bool rotated = make.OneIn(4), pools = !rotated && make.OneIn(4);
  if (pools) {
    attributes.Set(attr::kRoiPool, make.Pick({RoiPool::kTorchvision, RoiPool::kMmcv}));
  } else {
    attributes.Set(attr::kRatio, make.Pick({0, 0, 1, 2, 2, 3}));
    attributes.Set(attr::kAligned, make.OneIn(2));
  }
  if (rotated) {
    attributes.Set(attr::kRotated, true);
    attributes.Set(attr::kAngleScale, make.Pick<float>({1, -1, 0.017453292}));
  } else if (!pools) {
    attributes.Set(attr::kRoiMode,
                   make.Pick({kAverage, kAverage, kAverage, kMaxSample, kMaxCorner}));
  }
  const int64_t length = rotated ? 5 : 4;
  if (make.OneIn(6)) return SpelledPyramid(make, x, length, attributes);
  if (!rotated && !pools && make.OneIn(6)) {
    attributes.Set(attr::kPositionSensitive, true);
    attributes.Set(attr::kSize, Ints{make.Pick({1, 2, 3}), make.Pick({1, 2})});
  }
  std::vector<Node*> operands = Boxes(make, length);
  if (make.OneIn(8)) {  // So wide that a warp has one bin.
    x = make.Input({x->type.shape[0], 256, 3, 4}, x->type.dtype);
    attributes.Set(attr::kSize, Ints{make.Pick({1, 2}), make.Pick({2, 3, 4})});
  } else if (make.OneIn(8)) {  // So many that a block has several rows of bins.
    Node* boxes =
        make.Input({make.Extent(make.Pick({300, 1030})), length}, kF32, FillingOf(length));
    operands = {boxes, Images(make, *boxes)};
    x = make.Input({x->type.shape[0], 2, 9, 8}, x->type.dtype);
    attributes.Set(attr::kSize, Ints{7, 1});
  }
  operands.push_back(x);
  if (make.OneIn(3)) AddLevels(make, operands, attributes);
  if (make.OneIn(10)) std::ranges::copy(Boxes(make, length), std::back_inserter(operands));
  return make.Add(op::kRoiAlign, operands, attributes);
}

}  // namespace detfuse
