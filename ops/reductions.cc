#include "ops/reductions.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace detfuse {
namespace {

StatusOr<Shape> AlongAxesShape(const Node& node, Requirements&) {
  const Type& type = node.data().type;
  RETURN_IF_ERROR(CheckFloat(node.data(), "operand", std::max(type.rank(), 1)));
  Shape shape = type.shape;
  for (const int64_t axis : node.get(attr::kAxes)) {
    RETURN_IF_ERROR(CheckAxis(type, axis));
    if (node.is(op::kReduce)) shape[axis] = 1;
  }
  return shape;
}

StatusOr<Shape> GroupNormShape(const Node& node, Requirements& requirements) {
  const Type& type = node.data().type;
  RETURN_IF_ERROR(CheckFloat(node.data(), "operand", std::max(type.rank(), 2)));
  const int64_t groups = node.get(attr::kGroups);
  if (groups < 0 || groups > kMaxExtent) return Invalid("it cannot have ", groups, " groups");
  RETURN_IF_ERROR(
      requirements.Add({"the channel count", type.shape[1], Condition::Relation::kMultipleOf,
                        std::max<int64_t>(groups, 1)}));
  return type.shape;
}

double Sum(const std::vector<double>& row) { return std::accumulate(row.begin(), row.end(), 0.0); }

// The largest of `sign * row`, times `sign`. NaN wins.
double Extreme(const std::vector<double>& row, double sign) {
  double best = -INFINITY;
  for (const double x : row) {
    if (sign * x > best || std::isnan(x)) best = sign * x;
  }
  return sign * best;
}

// Replaces a row by its results.
void Compute(const Node& node, std::vector<double>& row) {
  const auto count = static_cast<double>(row.size());
  if (node.is(op::kReduce)) {
    const ReduceMode mode = node.get(attr::kReduceMode);
    row = {mode == ReduceMode::kSum    ? Sum(row)
           : mode == ReduceMode::kMean ? Sum(row) / count
                                       : Extreme(row, mode == ReduceMode::kMax ? 1 : -1)};
    return;
  }
  const bool softmax = node.is(op::kSoftmax);
  const double centre = softmax ? Extreme(row, 1) : Sum(row) / count;
  for (double& x : row) x = softmax ? std::exp(x - centre) : x - centre;
  const double divisor =
      softmax ? Sum(row)
              : std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / count +
                          node.get(attr::kEpsilon));
  for (double& x : row) x /= divisor;
}

void EvaluateRows(Evaluation& e) {
  const Tensor& from = e.operands[0];
  const Ints extents = Evaluate(RowExtents(e.node), e.bindings);
  const Ints written = e.node.is(op::kReduce) ? Ints(from.rank(), 1) : extents;
  Ints rows = e.result.shape;
  for (int axis = 0; axis < from.rank(); ++axis) rows[axis] /= written[axis];
  std::vector<double> row;
  ForEachIndex(rows, [&](Ints origin) {
    for (int axis = 0; axis < from.rank(); ++axis) origin[axis] *= extents[axis];
    const float* in = from.as<float>() + OffsetOf(origin, from.strides);
    row.clear();
    ForEachIndex(extents, [&](const Ints& i) { row.push_back(in[OffsetOf(i, from.strides)]); });
    Compute(e.node, row);
    float* out = e.result.as<float>() + OffsetOf(origin, e.result.strides);
    auto next = row.begin();
    ForEachIndex(written, [&](const Ints& i) { out[OffsetOf(i, e.result.strides)] = *next++; });
  });
}

}  // namespace

Shape RowExtents(const Node& node) {
  const Shape& shape = node.data().type.shape;
  if (node.is(op::kGroupNorm)) {
    const int64_t groups = node.get(attr::kGroups);
    Shape extents = shape;
    extents[0] = 1;
    extents[1] = groups == 0 ? 1 : shape[1] / groups;
    return extents;
  }
  Shape extents(shape.size(), 1);
  for (const int64_t axis : node.get(attr::kAxes)) extents[axis] = shape[axis];
  return extents;
}

std::vector<OpDef> ReductionOps() {
  return {
      {op::kReduce,
       OpKind::kAnchor,
       "x",
       "Over `axes`, which keep an extent of 1",
       1,
       1,
       {{attr::kAxes, Ints{}}, {attr::kReduceMode, ReduceMode::kMean}},
       AlongAxesShape,
       EvaluateRows,
       kReduces},
      {op::kSoftmax,
       OpKind::kAnchor,
       "x",
       "Over all of `axes` together",
       1,
       1,
       {{attr::kAxes, Ints{}}},
       AlongAxesShape,
       EvaluateRows,
       kReduces},
      {op::kGroupNorm,
       OpKind::kAnchor,
       "x",
       "Gives each group of channels of each image mean 0 and variance 1. With 0 `groups`, each "
       "channel is one: instance norm",
       1,
       1,
       {{attr::kGroups, 0}, {attr::kEpsilon, 1e-5f}},
       GroupNormShape,
       EvaluateRows,
       kReduces},
  };
}

}  // namespace detfuse
