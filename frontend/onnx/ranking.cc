// Operators that choose elements or boxes by their scores.
#include "frontend/onnx/node.h"
#include "ops/indexing.h"
#include "ops/samplers.h"
#include "ops/selection.h"

namespace detfuse {
namespace {

StatusOr<Node*> ArgMax(Import& node, bool largest) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  const Shape shape = Reduced(node.shape(), {axis}, node.Int("keepdims", 1) != 0);
  ASSIGN_OR_RETURN(Node * found, node.Add(op::kArgMax, node.inputs,
                                          {{attr::kAxis, axis},
                                           {attr::kLargest, largest},
                                           {attr::kLast, node.Int("select_last_index", 0) != 0},
                                           {attr::kSkipsNan, true}}));
  return node.Reshape(found, shape);
}

// Exporters write a scalar as often with an axis as without.
StatusOr<Node*> ScalarInput(const Import& node, size_t i, bool floats) {
  const Type& type = node.inputs[i]->type;
  const std::string what = Cat("input ", i, ", ", Quoted(node.proto.input[i]), ", must be one ",
                               floats ? "float" : "integer");
  if (IsFloat(type.dtype) != floats) return InvalidArgumentError(what, ", not ", type);
  return Annotate(node.Reshape(node.inputs[i], {}), what);
}

// A `k` that only the run tells is a count: that of the positions below it. One more position lets
// the run refuse a `k` that is too large.
StatusOr<Dim> CountToTake(Import& node, const Dim& length) {
  if (node.opset < 10) return Dim(node.Int("k", -1));
  if (!node.Optional(1)) return InvalidArgumentError("input 1 is missing");
  ASSIGN_OR_RETURN(Node * k, ScalarInput(node, 1, false));
  if (const StatusOr<Shape> known = node.Extents(1); known.ok()) return known->front();
  ASSIGN_OR_RETURN(Node * positions, node.Add(op::kExtents, {},
                                              {{attr::kValues, Shape{0}},
                                               {attr::kShape, Shape{length + 1}},
                                               {attr::kSteps, Shape{1}}}));
  ASSIGN_OR_RETURN(Node * below, node.Add(op::kLess, {positions, k}));
  Dim count = node.state.NewSymbol("k");
  RETURN_IF_ERROR(node.Add(op::kNonZero, {below}, {{attr::kCount, count}}).status());
  return count;
}

StatusOr<Node*> TopK(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(-1));
  ASSIGN_OR_RETURN(const Dim count, CountToTake(node, node.shape()[axis]));
  node.Int("sorted", 1);  // Without it, any order will do.
  Attributes attributes = {{attr::kAxis, axis}, {attr::kLargest, node.Int("largest", 1) != 0}};
  // ONNX Runtime too finds a single element as ArgMax does, which tells what becomes of NaN.
  if (count == 1) attributes.Set(attr::kSkipsNan, true);
  if (count != 1) attributes.Set(attr::kCount, count);
  ASSIGN_OR_RETURN(Node * indices,
                   node.Add(count == 1 ? op::kArgMax : op::kTopK, {node.inputs[0]}, attributes));
  node.later_outputs = {indices};
  return node.Add(op::kGather, {node.inputs[0], indices}, {{attr::kAxis, axis}});
}

StatusOr<Node*> NonMaxSuppression(Import& node) {
  const int64_t centred = node.Int("center_point_box", 0);
  if (centred != 0 && centred != 1)
    return InvalidArgumentError("center_point_box is ", centred, " but must be 0 or 1");
  std::vector<Node*> operands = {node.inputs[0], node.inputs[1]};
  ASSIGN_OR_RETURN(Node * iou, node.Optional(3) ? ScalarInput(node, 3, true) : node.Scalar(0));
  if (iou->is(OpKind::kConstant)) {
    ASSIGN_OR_RETURN(const Numbers value, ToVector<float>(iou->value));
    if (!(value[0] >= 0 && value[0] <= 1))
      return InvalidArgumentError("its IoU threshold is ", value[0], " but must be from 0 to 1");
  }
  operands.push_back(iou);
  if (node.Optional(4)) {
    ASSIGN_OR_RETURN(operands.emplace_back(), ScalarInput(node, 4, true));
  }
  Dim limit = 0;
  if (node.Optional(2)) {
    ASSIGN_OR_RETURN(Node * most, ScalarInput(node, 2, false));
    const StatusOr<Shape> known = node.Extents(2);
    if (!known.ok()) operands.push_back(most);
    limit = known.ok() ? node.state.extents.Greatest(known->front(), 0) : kMaxExtent;
    if (limit.constant()) limit = Min(limit, kMaxExtent);
  }
  using enum selection::BoxFormat;
  return node.Add(op::kNms, operands,
                  {{attr::kCount, node.state.NewSymbol("k")},
                   {attr::kLimit, limit},
                   {attr::kBoxes, centred == 1 ? kCentres : kCorners}});
}

}  // namespace

OnnxRules RankingRules() {
  return {
      {"ArgMax", {1, 1, [](Import& node) { return ArgMax(node, true); }, "arg_max"}},
      {"ArgMin", {1, 1, [](Import& node) { return ArgMax(node, false); }, "arg_max"}},
      {"NonMaxSuppression", {2, 5, NonMaxSuppression, "nms"}},
      {"TopK", {1, 2, TopK, "top_k, arg_max, gather", "The result is always sorted"}},
  };
}

}  // namespace detfuse
