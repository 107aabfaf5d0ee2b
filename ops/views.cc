// Ops that only rename elements.
#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/ops.h"

namespace detfuse {
namespace {

StatusOr<Shape> TransposeShape(const Node& node, Requirements&) {
  const Shape& from = node.operands[0]->type.shape;
  const Ints& perm = node.get<Ints>("perm");
  Ints axes(from.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(perm, axes)) {
    return Invalid("perm ", Bracketed(perm), " is not an order of ", from.size(), " axes");
  }
  if (node.type.dtype != node.operands[0]->type.dtype) return Invalid("it cannot change the type");
  Shape shape;
  for (const int64_t axis : perm) shape.push_back(from[axis]);
  return shape;
}

void EvaluateTranspose(Evaluation& e) {
  Tensor view = e.operands[0];
  view.shape = e.result.shape;
  const Ints& perm = e.node.get<Ints>("perm");
  for (int axis = 0; axis < view.rank(); ++axis)
    view.strides[axis] = e.operands[0].strides[perm[axis]];
  CopyElements(view, e.result);
}

StatusOr<Shape> ConcatShape(const Node& node, Requirements& requirements) {
  const Type& first = node.operands[0]->type;
  const int64_t along = node.get<int64_t>("axis");
  if (along < 0 || along >= first.rank()) return Invalid(first, " has no axis ", along);
  Shape shape = first.shape;
  for (size_t i = 1; i < node.operands.size(); ++i) {
    const Type& type = node.operands[i]->type;
    if (type.rank() != first.rank() || IsFloat(type.dtype) != IsFloat(first.dtype)) {
      return Invalid("it cannot join ", first, " and ", type);
    }
    for (int axis = 0; axis < type.rank(); ++axis) {
      const Dim& extent = type.shape[axis];
      if (axis == along) {
        shape[axis] = shape[axis] + extent;
        continue;
      }
      RETURN_IF_ERROR(requirements.Add({Cat("axis ", axis, " of operand ", i), extent,
                                        Condition::Relation::kEquals, shape[axis]}));
      if (extent.constant()) shape[axis] = extent;
    }
  }
  return shape;
}

void EvaluateConcat(Evaluation& e) {
  const int axis = e.node.get<int64_t>("axis");
  Tensor slice = e.result;
  for (const Tensor& operand : e.operands) {
    slice.shape = operand.shape;
    if (operand.size() > 0) CopyElements(operand, slice);
    slice.data += operand.shape[axis] * slice.strides[axis] * SizeOf(slice.dtype);
  }
}

}  // namespace

std::vector<OpDef> ViewOps() {
  constexpr int kAny = std::numeric_limits<int>::max();
  return {
      {"transpose", OpKind::kView, 1, 1, {{"perm", Ints{}}}, TransposeShape, EvaluateTranspose},
      {"concat", OpKind::kView, 1, kAny, {{"axis", int64_t{1}}}, ConcatShape, EvaluateConcat},
  };
}

}  // namespace detfuse
