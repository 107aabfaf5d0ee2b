// Ops that only rename elements.
#include <algorithm>

#include "ir/verifier.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

StatusOr<Shape> TransposeShape(const Node& node, Decision&) {
  const Shape& from = node.operands[0]->type.shape;
  const Ints& perm = node.get(attr::kPerm);
  if (!std::ranges::is_permutation(perm, AllAxes(from.size()))) {
    return InvalidArgumentError("perm ", Bracketed(perm), " is not an order of ", from.size(),
                                " axes");
  }
  return ListOf(perm, [&](int64_t axis) { return from[axis]; });
}

void EvaluateTranspose(Evaluation& e) {
  const Tensor& x = e.operands[0];
  const auto stride = [&](int64_t axis) { return x.strides[axis]; };
  CopyElements({x.dtype, e.result.shape, ListOf(e.node.get(attr::kPerm), stride), x.data},
               e.result);
}

StatusOr<Shape> ConcatShape(const Node& node, Decision& valid) {
  const Type& first = node.operands[0]->type;
  const int64_t along = node.get(attr::kAxis);
  RETURN_IF_ERROR(CheckAxis(first, along));
  Shape shape = first.shape;
  for (size_t i = 1; i < node.operands.size(); ++i) {
    const Type& type = node.operands[i]->type;
    if (type.rank() != first.rank() || IsFloat(type.dtype) != IsFloat(first.dtype)) {
      return InvalidArgumentError("it cannot join ", first, " and ", type);
    }
    for (int axis = 0; axis < type.rank(); ++axis) {
      const Dim& extent = type.shape[axis];
      if (axis == along) {
        shape[axis] = shape[axis] + extent;
        continue;
      }
      valid.Require({Cat("axis ", axis, " of operand ", i), extent, kEquals, shape[axis]});
      if (extent.constant()) shape[axis] = extent;
    }
  }
  return shape;
}

void EvaluateConcat(Evaluation& e) {
  const int axis = e.node.get(attr::kAxis);
  Tensor slice = e.result;
  for (const Tensor& operand : e.operands) {
    slice.shape = operand.shape;
    if (operand.size() > 0) CopyElements(operand, slice);
    slice.data += operand.shape[axis] * slice.strides[axis] * SizeOf(slice.dtype);
  }
}

StatusOr<Shape> ReshapeShape(const Node& node, Decision& valid) {
  const Shape &from = node.operands[0]->type.shape, &to = node.get(attr::kShape);
  RETURN_IF_ERROR(CheckShapeLimits(to, valid));  // Before its product is expanded.
  RequireExtents(to, valid);
  valid.Require(
      {Cat("the number of elements in ", Bracketed(to)), Product(to), kEquals, Product(from)});
  return to;
}

void EvaluateReshape(Evaluation& e) {
  e.result.data = e.operands[0].data;
  e.result.owner = e.operands[0].owner;
}

StatusOr<Shape> SliceShape(const Node& node, Decision& valid) {
  const int64_t axis = node.get(attr::kAxis), step = node.get(attr::kStep);
  RETURN_IF_ERROR(CheckAxis(node.operands[0]->type, axis));
  if (step == 0 || step < -kMaxExtent || step > kMaxExtent)
    return InvalidArgumentError("the step is ", step);
  Shape shape = node.operands[0]->type.shape;
  const Dim &start = node.get(attr::kStart), &count = node.get(attr::kCount);
  const Dim extent = std::exchange(shape[axis], count), last = start + (count - 1) * step;
  RequireExtents(shape, valid);
  // An empty slice may start anywhere.
  const Dim any = Min(count, 1), low = step > 0 ? start : last, high = step > 0 ? last : start;
  if (!low.IsKnownNonNegative()) {
    valid.Require({"the least index", low * any, kAtLeast, 0});
  }
  if (!(extent - high - 1).IsKnownNonNegative()) {
    valid.Require({Cat("axis ", axis), extent, kAtLeast, (high + 1) * any});
  }
  return shape;
}

void EvaluateSlice(Evaluation& e) {
  Tensor view = e.operands[0];
  int64_t& stride = view.strides[e.node.get(attr::kAxis)];
  view.shape = e.result.shape;
  view.data += e.node.get(attr::kStart).Evaluate(e.bindings) * stride * SizeOf(view.dtype);
  stride *= e.node.get(attr::kStep);
  CopyElements(view, e.result);
}

StatusOr<Shape> ExpandShape(const Node& node, Decision& valid) {
  RequireExtents(node.get(attr::kShape), valid);
  return BroadcastShapes({node.get(attr::kShape), node.operands[0]->type.shape}, valid);
}

void EvaluateExpand(Evaluation& e) {
  CopyElements(Broadcast(e.operands[0], e.result.shape), e.result);
}

}  // namespace

std::vector<OpDef> ViewOps() {
  constexpr OpKind kView = OpKind::kView;
  return {
      OpDef(op::kTranspose, kView, "x", "Axis i is axis `perm[i]` of `x`", {{attr::kPerm, Ints{}}},
            TransposeShape, EvaluateTranspose),
      OpDef(op::kConcat, kView, "x, ...", "Joins its operands along `axis`", {{attr::kAxis, 1}},
            ConcatShape, EvaluateConcat, kConverts),
      OpDef(op::kReshape, kView, "x", "The same elements in row-major order",
            {{attr::kShape, Shape{}}}, ReshapeShape, EvaluateReshape),
      OpDef(
          op::kSlice, kView, "x",
          "`count` elements along `axis`, from `start`, `step` apart. All of them must be in range",
          {{attr::kAxis, 1}, {attr::kStart, Dim(0)}, {attr::kCount, Dim(1)}, {attr::kStep, 1}},
          SliceShape, EvaluateSlice),
      OpDef(op::kExpand, kView, "x", "`x` broadcast with `shape`", {{attr::kShape, Shape{}}},
            ExpandShape, EvaluateExpand),
  };
}

}  // namespace detfuse
