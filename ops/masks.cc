#include "ops/masks.h"

#include "runtime/device/mask_taps.cuh"

namespace detfuse {
namespace {

using enum Condition::Relation;

StatusOr<Shape> PasteShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckFloat(node.data(), "masks", 3));
  const Type& boxes = node.operands[1]->type;
  if (boxes.rank() != 2 || IsFloat(boxes.dtype))
    return InvalidArgumentError("the boxes must be integers of rank 2, not ", boxes);
  const Shape& image = node.get(attr::kShape);
  if (image.size() != 2)
    return InvalidArgumentError("shape ", Bracketed(image), " must be a height and a width");
  const Dim& count = node.data().type.shape[0];
  valid.Require({"the length of a box", boxes.shape[1], kEquals, 4});
  valid.Require({"the number of boxes, one for each mask,", boxes.shape[0], kEquals, count});
  RequireExtents(image, valid);
  return Shape{count, image[0], image[1]};
}

void EvaluatePaste(Evaluation& e) {
  const Tensor& from = e.operands[0];
  float* out = e.result.as<float>();
  ForEachIndex(e.result.shape, [&](const Ints& i) {
    const int64_t* box = e.operands[1].as<int64_t>() + 4 * i[0];
    const masks::Axis y(box[1], box[3], from.shape[1], e.result.shape[1]);
    const masks::Axis x(box[0], box[2], from.shape[2], e.result.shape[2]);
    float& pixel = *out++ = 0;
    if (!y.Covers(i[1]) || !x.Covers(i[2])) return;
    const masks::Tap down = y.At(i[1]), across = x.At(i[2]);
    const auto row = [&](int at) {
      const float* cells = from.as<float>() + i[0] * from.strides[0] + at * from.strides[1];
      return across.Blend<double>(cells[across.low], cells[across.high]);
    };
    pixel = down.Blend(row(down.low), row(down.high));
  });
}

}  // namespace

std::vector<OpDef> MaskOps() {
  return {{.name = op::kPasteMasks,
           .kind = OpKind::kAnchor,
           .operands = "masks, boxes",
           .summary = "Resizes each mask to its box, linearly with half-pixel coordinates, and "
                      "pastes it into an image of zeros whose height and width are `shape`. A box "
                      "is the integers x1, y1, x2, y2, with both ends included. Nothing is pasted "
                      "if the box is inverted or a coordinate reaches 2^30 in magnitude",
           .attributes = {{attr::kShape, Shape{}}},
           .shape = PasteShape,
           .evaluate = EvaluatePaste,
           .count_maps = [](const Node&) { return 0; }}};
}

}  // namespace detfuse
