#include "frontend/onnx/assignment.h"

#include "ops/samplers.h"
#include "ops/view_builder.h"

namespace detfuse {
namespace {

// Integers that are `first` plus each index times its step. An axis of extent 1 has no step.
struct Ramp {
  Dim first;
  Shape steps;

  bool flat() const {
    return std::ranges::all_of(steps, [](const Dim& it) { return it == 0; });
  }
};

// From a list in row-major order, of which `element` gives the entry at an offset.
std::optional<Ramp> FitRamp(const Ints& shape, const std::function<Dim(int64_t)>& element) {
  if (Contains(shape, 0)) return std::nullopt;
  const Ints strides = StridesOf(shape);
  Ramp ramp{element(0), Shape(shape.size())};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) ramp.steps[axis] = element(strides[axis]) - ramp.first;
  }
  bool fits = true;
  ForEachIndex(shape, [&](const Ints& index) {
    Dim expected = ramp.first;
    for (size_t axis = 0; fits && axis < shape.size(); ++axis)
      expected = expected + ramp.steps[axis] * index[axis];
    fits = fits && element(OffsetOf(index, strides)) == expected;
  });
  return fits ? std::optional(ramp) : std::nullopt;
}

// Every `depth`-th element of a constant or a list of sizes from `column` on, in this shape.
std::optional<Ramp> OfListed(const Node& node, const Shape& shape, int64_t column, int64_t depth) {
  if (node.is(OpKind::kConstant)) {
    const StatusOr<Tensor> all = Convert(node.value, DType::kI64);
    if (!all.ok()) return std::nullopt;
    return FitRamp(Evaluate(shape, {}),
                   [&](int64_t i) { return all->as<int64_t>()[i * depth + column]; });
  }
  const std::optional<Shape> all = KnownElements(node);
  if (!all) return std::nullopt;
  return FitRamp(Evaluate(shape, {}), [&](int64_t i) { return (*all)[i * depth + column]; });
}

std::optional<Ramp> RampOf(const Node& node, int& budget);

// An operand that is broadcast to `shape`.
std::optional<Ramp> Spread(const Node& operand, const Shape& shape, int& budget) {
  std::optional<Ramp> ramp = RampOf(operand, budget);
  if (!ramp) return std::nullopt;
  const size_t added = shape.size() - ramp->steps.size();
  for (size_t axis = 0; axis < ramp->steps.size(); ++axis) {
    if (ramp->steps[axis] != 0 && operand.type.shape[axis] != shape[added + axis])
      return std::nullopt;
  }
  ramp->steps.insert(ramp->steps.begin(), added, 0);
  return ramp;
}

std::optional<Ramp> OfView(const Node& node, int& budget) {
  const Shape& shape = node.type.shape;
  if (node.is(op::kExpand)) return Spread(node.data(), shape, budget);
  std::optional<Ramp> from = RampOf(node.data(), budget);
  if (!from) return std::nullopt;
  if (node.is(op::kSlice)) {
    Dim& step = from->steps[node.get(attr::kAxis)];
    from->first = from->first + node.get(attr::kStart) * step;
    step = node.get(attr::kCount) == 1 ? 0 : step * node.get(attr::kStep);
    return from;
  }
  if (!MovesUnitAxes(node)) return std::nullopt;
  Ramp ramp{from->first, Shape(shape.size())};
  for (size_t axis = 0, source = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    while (node.data().type.shape[source] == 1) ++source;
    ramp.steps[axis] = from->steps[source++];
  }
  return ramp;
}

std::optional<Ramp> RampOf(const Node& node, int& budget) {
  const Shape& shape = node.type.shape;
  if (--budget < 0 || node.type.dtype != DType::kI64) return std::nullopt;
  if (node.is(op::kExtents) && node.get(attr::kValues).size() == 1) {
    Ramp ramp{node.get(attr::kValues)[0], StepsOf(node)};
    ramp.steps.resize(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) ramp.steps[axis] = 0;
    }
    return ramp;
  }
  if (node.operands.empty()) return OfListed(node, shape, 0, 1);
  if (node.is(op::kCast)) return RampOf(node.data(), budget);
  if (node.is(op::kExpand, op::kReshape, op::kSlice)) return OfView(node, budget);
  if (!node.is(op::kAdd)) return std::nullopt;
  std::optional<Ramp> sum = Spread(*node.operands[0], shape, budget);
  const std::optional<Ramp> other = Spread(*node.operands[1], shape, budget);
  if (!sum || !other) return std::nullopt;
  sum->first = sum->first + other->first;
  std::ranges::transform(sum->steps, other->steps, sum->steps.begin(), std::plus());
  return sum;
}

// One coordinate of the indices, whose last axis then has extent 1.
std::optional<Ramp> ColumnOf(const Node& indices, int64_t column, int64_t depth) {
  int budget = 64;
  if (depth == 1) return RampOf(indices, budget);
  if (indices.is(op::kConcat) && indices.get(attr::kAxis) == indices.type.rank() - 1 &&
      std::ranges::all_of(indices.operands,
                          [](const Node* it) { return it->type.shape.back() == 1; }))
    return RampOf(*indices.operands[column], budget);
  Shape shape = indices.type.shape;
  shape.back() = 1;
  return OfListed(indices, shape, column, depth);
}

// `x` with `part` in place of the box from `corner` on, which is whole along the earlier axes.
StatusOr<Node*> Replace(const Import& node, Node* x, Node* part, const Shape& corner, size_t axis) {
  if (axis == corner.size()) return part;
  const Dim &extent = x->type.shape[axis], &count = part->type.shape[axis];
  if (corner[axis] == 0 && count == extent) return Replace(node, x, part, corner, axis + 1);
  // An empty slice may start anywhere.
  const Dim start = node.state.extents.Least(corner[axis], extent), end = start + count;
  ASSIGN_OR_RETURN(Node * middle, node.Slice(x, axis, start, count));
  ASSIGN_OR_RETURN(middle, Replace(node, middle, part, corner, axis + 1));
  ASSIGN_OR_RETURN(Node * before, node.Slice(x, axis, 0, start));
  ASSIGN_OR_RETURN(Node * after, node.Slice(x, axis, end, extent - end));
  std::vector<Node*> pieces = {before, middle, after};
  std::erase_if(pieces, [&](const Node* it) { return it != middle && it->type.shape[axis] == 0; });
  return node.Add(op::kConcat, pieces, {{attr::kAxis, static_cast<int64_t>(axis)}});
}

}  // namespace

StatusOr<Node*> AssignSlice(const Import& node) {
  const Shape& listed = node.shape(1);
  const int64_t depth = listed.back().Evaluate({});
  Shape corner, box = node.shape();
  // Each wide axis of the list, in turn, must count up one coordinate and leave the others alone.
  size_t next = 0;
  const auto skip_unit_axes = [&] {
    while (next + 1 < listed.size() && listed[next] == 1) ++next;
  };
  for (int64_t axis = 0; axis < depth; ++axis) {
    std::optional<Ramp> ramp = ColumnOf(*node.inputs[1], axis, depth);
    if (!ramp) return nullptr;
    skip_unit_axes();
    box[axis] = 1;
    if (!ramp->flat()) {
      if (std::exchange(ramp->steps[next], 0) != 1 || !ramp->flat()) return nullptr;
      box[axis] = listed[next++];
    }
    const bool from_end = ((ramp->first + box[axis]) * -1).IsKnownNonNegative();
    if (!from_end && node.state.extents.Less(ramp->first, 0) != 0) return nullptr;
    corner.push_back(from_end ? ramp->first + node.shape()[axis] : ramp->first);
  }
  skip_unit_axes();
  if (next + 1 != listed.size()) return nullptr;
  ASSIGN_OR_RETURN(Node * part, node.Reshape(node.inputs[2], box));
  return Replace(node, node.inputs[0], part, corner, 0);
}

}  // namespace detfuse
