// Gathers, scatters, running sums and grid sampling.
#include "ops/indexing.h"
#include "tests/fuzz/maker.h"

namespace detfuse {
namespace {

template <class Enum>
Enum AnyWord(Maker& make, const AttributeId<Enum>& attribute) {
  return attribute.words[make.Below(attribute.words.size())].value;
}

// Indices that broadcast to `shape` and are within `extent`, which is fixed so that no call can
// empty it. Some count from the end.
Node* IndicesInto(Maker& make, int64_t extent, Shape shape) {
  if (extent == 0) throw Misfit();
  for (Dim& other : shape) {
    if (make.OneIn(2)) other = 1;
  }
  const DType type = make.Pick({DType::kI32, DType::kI64});
  Node* limit = make.Scalar(extent, type);
  Node* indices = make.Add(op::kMod, {make.Input(shape, type, {.scale = 100}), limit});
  return make.OneIn(3) ? make.Add(op::kSub, {indices, limit}) : indices;
}

// The operands that index one or two axes of `x`, for a result or updates of the returned shape.
Shape AddIndices(Maker& make, const Node& x, int64_t axis, std::vector<Node*>& operands) {
  const int64_t end = std::min<int64_t>(axis + 1 + make.OneIn(4), 4);
  Shape shape = x.type.shape;
  for (int64_t i = axis; i < end; ++i) shape[i] = make.Pick({1, 2, 5, 9});
  for (int64_t i = axis; i < end; ++i)
    operands.push_back(IndicesInto(make, Maker::Fixed(x.type.shape[i]), shape));
  return shape;
}

Node* Scatter(Maker& make, Node* x, int64_t axis) {
  std::vector<Node*> operands = {x, nullptr};
  const Shape shape = AddIndices(make, *x, axis, operands);
  operands[1] = make.Input(shape, x->type.dtype);
  return make.Add(op::kScatter, operands,
                  {{attr::kAxis, axis}, {attr::kScatterMode, AnyWord(make, attr::kScatterMode)}});
}

Node* GridSample(Maker& make, Node* x) {
  const Shape points = {x->type.shape[0], make.Extent(make.Pick({1, 2, 7})),
                        make.Extent(make.Pick({1, 4, 9})), 2};
  return make.Add(op::kGridSample, {x, make.Input(points, {}, {.scale = make.Pick<float>({1, 3})})},
                  {{attr::kGridMode, AnyWord(make, attr::kGridMode)},
                   {attr::kGridPadding, AnyWord(make, attr::kGridPadding)},
                   {attr::kAligned, make.OneIn(2)}});
}

}  // namespace

Node* IndexStep(Maker& make, Node* x) {
  const int64_t axis = make.Below(4);
  switch (make.Below(5)) {
    case 0:
      return Scatter(make, x, axis);
    case 1:
      return GridSample(make, x);
    case 2:
      return make.Add(op::kCumSum, {x},
                      {{attr::kAxis, axis},
                       {attr::kExclusive, make.OneIn(2)},
                       {attr::kReverse, make.OneIn(2)}});
    default: {
      std::vector<Node*> operands = {x};
      AddIndices(make, *x, axis, operands);
      return make.Add(op::kGather, operands, {{attr::kAxis, axis}});
    }
  }
}

}  // namespace detfuse
