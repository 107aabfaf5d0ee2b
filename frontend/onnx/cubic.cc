#include "frontend/onnx/cubic.h"

#include "ops/indexing.h"
#include "ops/samplers.h"
#include "ops/term.h"

namespace detfuse {
namespace {

using enum sampling::Coordinates;

// `scale` is 0 if it is the ratio of the extents.
StatusOr<Node*> AlongAxis(const Import& node, Node* x, int axis, const Dim& out, float scale,
                          sampling::Coordinates coordinates, float a) {
  Builder& builder = node.state.builder;
  const Dim in = x->type.shape[axis];
  Shape shape(x->type.rank(), 1), steps(shape.size());
  shape[axis] = out;
  steps[axis] = 1;
  const Shape sizes = {in, out, in - 1, Max(out - 1, 1), Min(out - 1, 1)};
  ASSIGN_OR_RETURN(const auto numbers, TryListOf(sizes, [&](const Dim& size) {
                     return node.state.extents.Make({size}, {}, DType::kF32);
                   }));
  const Term from(builder, numbers[0]), to(builder, numbers[1]), last(builder, numbers[2]),
      gaps(builder, numbers[3]), several(builder, numbers[4]);
  ASSIGN_OR_RETURN(
      Node * indices,
      node.Add(op::kExtents, {},
               {{attr::kValues, Shape{0}}, {attr::kShape, shape}, {attr::kSteps, steps}},
               DType::kF32));
  const Term at(builder, indices), factor = scale != 0 ? Term(scale) : to / from;
  Term position = coordinates == kAlignCorners ? at * last / gaps
                  : coordinates == kAsymmetric ? at / factor
                                               : (at + 0.5) / factor - 0.5;
  if (coordinates == kPytorchHalfPixel) position = position * several;
  const Term whole = Term::Of(op::kFloor, {position});
  std::optional<Term> sum;
  for (const int tap : {-1, 0, 1, 2}) {
    const Term place = whole + tap, d = Term::Of(op::kAbs, {place - position});
    const Term weight = tap == 0 || tap == 1 ? (d * (a + 2) - (a + 3)) * d * d + 1
                                             : ((d * a - 5 * a) * d + 8 * a) * d - 4 * a;
    ASSIGN_OR_RETURN(Node * inside, Term::Of(op::kClip, {place, 0, last}).RoundedTo(DType::kF32));
    ASSIGN_OR_RETURN(inside, node.Add(op::kCast, {inside}, {}, DType::kI64));
    ASSIGN_OR_RETURN(Node * taken, node.Add(op::kGather, {x, inside}, {{attr::kAxis, axis}}));
    const Term share = Term(builder, taken) * weight;
    sum = sum ? *sum + share : share;
  }
  return sum->RoundedTo(DType::kF32);
}

}  // namespace

StatusOr<Node*> ResizeCubic(const Import& node, const Attributes& attributes, float a) {
  Node* x = node.inputs[0];
  const sampling::Coordinates coordinates = attributes.get(attr::kCoordinates);
  if (!IsFloat(node.dtype()) || attributes.contains(attr::kScaleBits.name) ||
      coordinates == kHalfPixelSymmetric || coordinates == kTfHalfPixel) {
    return InvalidArgumentError(
        "a cubic one needs floats, sizes or constant scales, and positions that are "
        "half_pixel, pytorch_half_pixel, asymmetric or align_corners");
  }
  const Numbers& scales = attributes.get(attr::kScales);
  for (int axis = node.rank() - 1; axis >= 0; --axis) {
    const Dim& out = attributes.get(attr::kShape)[axis];
    const float scale = scales.empty() ? 0 : scales[axis];
    if (out == node.shape()[axis] && (scale == 0 || scale == 1)) continue;
    ASSIGN_OR_RETURN(x, AlongAxis(node, x, axis, out, scale, coordinates, a));
  }
  return x->type.dtype == node.dtype() ? x : node.Add(op::kCopy, {x}, {}, node.dtype());
}

}  // namespace detfuse
