// Ops that take a statistic of every row of their operand.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/term.h"

namespace detfuse {
namespace {

StatusOr<Shape> AlongAxesShape(const Node& node, Decision&) {
  const Type& type = node.data().type;
  RETURN_IF_ERROR(CheckFloat(node.data(), "operand", std::max(type.rank(), 1)));
  Shape shape = type.shape;
  for (const int64_t axis : node.get(attr::kAxes)) {
    RETURN_IF_ERROR(CheckAxis(type, axis));
    if (node.is(op::kReduce)) shape[axis] = 1;
  }
  return shape;
}

StatusOr<Shape> GroupNormShape(const Node& node, Decision& valid) {
  const Type& type = node.data().type;
  RETURN_IF_ERROR(CheckFloat(node.data(), "operand", std::max(type.rank(), 2)));
  const int64_t groups = node.get(attr::kGroups);
  if (groups < 0 || groups > kMaxExtent)
    return InvalidArgumentError("it cannot have ", groups, " groups");
  valid.Require({"the channel count", type.shape[1], Condition::Relation::kMultipleOf,
                 std::max<int64_t>(groups, 1)});
  return type.shape;
}

// The scale and the bias, its other operands, broadcast to the normalised one.
template <StatusOr<Shape> (*kNormShape)(const Node&, Decision&)>
StatusOr<Shape> AffineShape(const Node& node, Decision& valid) {
  ASSIGN_OR_RETURN(Shape shape, kNormShape(node, valid));
  for (const auto& [i, role] : {std::pair(1, "scale"), {2, "bias"}}) {
    const Shape& own = node.operands[i]->type.shape;
    RETURN_IF_ERROR(CheckFloat(*node.operands[i], role, std::min(own.size(), shape.size())));
    RequireEach(own, Cat("the ", role), Condition::Relation::kBroadcastsTo, shape, valid);
  }
  return shape;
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

void EvaluateAffine(Evaluation& e) {
  EvaluateRows(e);
  float* out = e.result.as<float>();
  const Tensor scale = Broadcast(e.operands[1], e.result.shape),
               bias = Broadcast(e.operands[2], e.result.shape);
  ForEachIndex(e.result.shape, [&](const Ints& index) {
    *out = double{*out} * scale.at<float>(index) + bias.at<float>(index);
    ++out;
  });
}

// A scalar scale of 1 or bias of 0 stands for none, and takes no step.
StatusOr<Node*> ScaleAndShift(Builder& builder, const Node& node, Term y) {
  const auto is = [&](int i, float number) {
    const Node& operand = *node.operands[i];
    return operand.is(OpKind::kConstant) && operand.type.rank() == 0 &&
           ToVector<float>(operand.value).value_or(Numbers()) == Numbers{number};
  };
  if (!is(1, 1)) y = y * Term(builder, node.operands[1]);
  if (!is(2, 0)) y = y + Term(builder, node.operands[2]);
  return y.RoundedTo(node.type.dtype);
}

StatusOr<Node*> DecomposeGroupNorm(Builder& builder, const Node& node) {
  const Term x(builder, node.operands[0]);
  return ScaleAndShift(builder, node, Term::Of(op::kGroupNorm, {x}, node.attributes));
}

StatusOr<Node*> DecomposeLayerNorm(Builder& builder, const Node& node) {
  const auto mean = [&](const Term& x) {
    return Term::Of(op::kReduce, {x}, {{attr::kAxes, node.get(attr::kAxes)}});
  };
  Term x(builder, node.operands[0]);
  if (node.data().narrow()) x = Term::Of(op::kCast, {x});
  const Term centred = x - mean(x);
  const Term deviation = Term::Of(op::kSqrt, {mean(centred * centred) + node.get(attr::kEpsilon)});
  return ScaleAndShift(builder, node, centred * (1 / deviation));
}

template <auto kNormShape>
OpDef Affine(OpId id, const char* summary, const AttributeDef& rows,
             decltype(OpDef::decompose) decompose) {
  OpDef op(id, OpKind::kComposite, "x, scale, bias", summary, {rows, {attr::kEpsilon, 1e-5f}},
           AffineShape<kNormShape>, EvaluateAffine);
  op.decompose = decompose;
  return op;
}

}  // namespace

Shape RowExtents(const Node& node) {
  const Shape& shape = node.data().type.shape;
  if (node.is(op::kGroupNorm, op::kAffineGroupNorm)) {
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
      OpDef(op::kReduce, OpKind::kAnchor, "x", "Over `axes`, which keep an extent of 1",
            {{attr::kAxes, Ints{}}, {attr::kReduceMode, ReduceMode::kMean}}, AlongAxesShape,
            EvaluateRows, kReduces | kAllowsPrologue),
      OpDef(op::kSoftmax, OpKind::kAnchor, "x", "Over all of `axes` together",
            {{attr::kAxes, Ints{}}}, AlongAxesShape, EvaluateRows, kReduces),
      OpDef(op::kGroupNorm, OpKind::kAnchor, "x",
            "Normalises each group of channels of each image to mean 0 and variance 1. With "
            "`groups=0`, each channel is its own group, which is instance norm",
            {{attr::kGroups, 0}, {attr::kEpsilon, 1e-5f}}, GroupNormShape, EvaluateRows, kReduces),
      Affine<GroupNormShape>(op::kAffineGroupNorm, "`group_norm(x) * scale + bias`",
                             {attr::kGroups, 0}, DecomposeGroupNorm),
      Affine<AlongAxesShape>(
          op::kLayerNorm,
          "`x` with mean 0 and variance 1 over all of `axes`, times `scale`, plus `bias`",
          {attr::kAxes, Ints{}}, DecomposeLayerNorm),
  };
}

}  // namespace detfuse
