#include "ops/ops.h"

#include <algorithm>

namespace detfuse {

const OpTable& Ops() {
  static const OpTable table = [] {
    OpTable all;
    for (const auto& family :
         {PointwiseOps(), ActivationOps(), ViewOps(), SamplerOps(), ConvOps(), PoolOps(),
          MatMulOps(), ReductionOps(), RoiOps(), SelectionOps(), IndexOps(), MaskOps()}) {
      for (const OpDef& op : family) all.emplace(op.name, op);
    }
    return all;
  }();
  return table;
}

Status CheckFloat(const Node& operand, std::string_view role, int rank) {
  if (IsFloat(operand.type.dtype) && operand.type.rank() == rank) return {};
  return InvalidArgumentError("the ", role, " must be floats of rank ", rank, ", not ",
                              operand.type);
}

Status CheckAxis(const Type& type, int64_t axis) {
  return axis >= 0 && axis < type.rank() ? OkStatus()
                                         : InvalidArgumentError(type, " has no axis ", axis);
}

void RequireExtents(const Shape& shape, Decision& valid) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis].IsKnownNonNegative()) continue;
    valid.Require({Cat("axis ", axis), shape[axis], Condition::Relation::kAtLeast, 0});
  }
}

void RequireEach(const Shape& shape, std::string_view role, Condition::Relation relation,
                 const Shape& bounds, Decision& valid) {
  const size_t first = bounds.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis)
    valid.Require({Cat("axis ", axis, " of ", role), shape[axis], relation, bounds[first + axis]});
}

Shape BroadcastShapes(const std::vector<Shape>& shapes, Decision& valid) {
  Shape result;
  for (const Shape& shape : shapes) {
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    auto extent = result.end() - shape.size();
    for (const Dim& other : shape) {
      *extent = Broadcast(*extent, other);
      ++extent;
    }
  }
  for (size_t i = 0; i < shapes.size(); ++i)
    RequireEach(shapes[i], Cat("operand ", i), Condition::Relation::kBroadcastsTo, result, valid);
  return result;
}

Status CheckList(const Node& node, AttributeId<Ints> list, size_t count, int64_t least) {
  const Ints& values = node.get(list);
  const auto fits = [&](int64_t value) { return value >= least && value <= kMaxExtent; };
  if (values.size() == count && std::ranges::all_of(values, fits)) return {};
  return InvalidArgumentError(list.name, " is ", Bracketed(values), " but must be ", count,
                              " numbers from ", least, " to ", kMaxExtent);
}

}  // namespace detfuse
