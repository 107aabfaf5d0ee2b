#include "ir/verifier.h"
#include "ops/roi_align.h"
#include "ops/view_builder.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

// Instance norm on `x` reshaped to [n, groups, the rest] is group norm on `x`.
StatusOr<Node*> AbsorbReshape(Builder& builder, const Node& norm, PassContext& context) {
  const Node& grouped = norm.data();
  if (norm.get(attr::kGroups) != 0 || !grouped.is(op::kReshape)) return nullptr;
  const Shape &from = grouped.data().type.shape, &to = grouped.type.shape;
  const int64_t groups = to[1].constant().value_or(0);
  if (from.size() < 2 || from[0] != to[0] || groups == 0 || !from[1].IsKnownMultipleOf(groups) ||
      Product(from) != Product(to) || !context.MayRewrite("group-norm", {&grouped, &norm})) {
    return nullptr;
  }
  Attributes attributes = norm.attributes;
  attributes.Set(attr::kGroups, groups);
  ASSIGN_OR_RETURN(Node * result,
                   builder.Add(*norm.op, grouped.operands, attributes, norm.type.dtype));
  return Reshape(builder, result, to);
}

void AbsorbPad(Node& conv, PassContext& context) {
  const Node& pad = conv.data();
  if (!pad.is(op::kPad) || pad.get(attr::kPadMode) != sampling::Rule::kConstant ||
      pad.get(attr::kValue) != 0 || conv.get(attr::kPadding) != Padding::kExplicit ||
      pad.type.dtype != pad.data().type.dtype) {
    return;
  }
  Node padded = conv;
  padded.operands[0] = pad.operands[0];
  auto edge = std::get<Ints>(padded.attributes[attr::kPads.name]).begin();
  for (const Shape& amounts : {pad.get(attr::kBefore), pad.get(attr::kAfter)}) {
    if (amounts[0] != 0 || amounts[1] != 0) return;
    for (const Dim& amount : {amounts[2], amounts[3]}) {
      if (amount.constant().value_or(-1) < 0) return;
      *edge++ += *amount.constant();
    }
  }
  const StatusOr<Shape> shape = InferShape(padded);
  if (shape.ok() && *shape == conv.type.shape && context.MayRewrite("fold-pad", {&pad, &conv}))
    conv = padded;
}

// RoIAlign converts float indices itself, and reads each image's boxes where they lie.
StatusOr<Node*> AbsorbBoxLists(Builder& builder, Node& roi, PassContext& context) {
  constexpr size_t kMaxLists = 32;  // Each adds to the kernel's arguments.
  Node*& batch = roi.operands[kRoiBatch];
  if (batch->is(op::kCast) && !IsFloat(batch->type.dtype) && SizeOf(batch->type.dtype) >= 4 &&
      (IsFloat(batch->data().type.dtype) || batch->type.dtype == DType::kI64) &&
      context.MayRewrite("box-lists", {batch, &roi})) {
    batch = batch->operands[0];
  }
  const Node& boxes = *roi.operands[kRoiBoxes];
  const auto keeps_type = [&](const Node* list) { return list->type.dtype == boxes.type.dtype; };
  if (!boxes.is(op::kConcat) || boxes.get(attr::kAxis) != 0 || boxes.operands.size() > kMaxLists ||
      !std::ranges::all_of(boxes.operands, keeps_type) || BoxListsOf(roi).size() > 1 ||
      batch->type.shape[0] != boxes.type.shape[0] ||
      !context.MayRewrite("box-lists", {&boxes, &roi})) {
    return nullptr;
  }
  std::vector<Node*> operands;
  Dim first = 0;
  for (Node* list : boxes.operands) {
    ASSIGN_OR_RETURN(Node * indices, Slice(builder, batch, 0, first, list->type.shape[0]));
    operands.insert(operands.end(), {list, indices});
    first = first + list->type.shape[0];
  }
  operands.insert(operands.begin() + kRoiMap, roi.operands.begin() + kRoiMap, roi.operands.end());
  roi.operands = operands;
  return nullptr;
}

}  // namespace

Status AbsorbOperands(Graph& graph, PassContext& context) {
  return RewriteEach(graph, [&](Builder& builder, Node& node) -> StatusOr<Node*> {
    if (node.is(op::kGroupNorm)) return AbsorbReshape(builder, node, context);
    if (node.is(op::kRoiAlign)) return AbsorbBoxLists(builder, node, context);
    if (node.is(op::kConv)) AbsorbPad(node, context);
    return nullptr;
  });
}

}  // namespace detfuse
