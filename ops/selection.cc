#include "ops/selection.h"

#include <algorithm>

namespace detfuse {
namespace {

using enum Condition::Relation;

StatusOr<Shape> AlongAxisShape(const Node& node, Decision& valid) {
  const int64_t axis = node.get(attr::kAxis);
  RETURN_IF_ERROR(CheckAxis(node.data().type, axis));
  Shape shape = node.data().type.shape;
  const Dim count = node.is(op::kTopK) ? node.get(attr::kCount) : 1;
  if (node.is(op::kTopK)) valid.Require({"the count", count, kAtMost, shape[axis]});
  shape[axis] = count;
  RequireExtents(shape, valid);
  return shape;
}

StatusOr<Shape> NonZeroShape(const Node& node, Decision&) {
  RETURN_IF_ERROR(CheckAxis(node.data().type, 0));
  return Shape{node.get(attr::kCount), node.data().type.rank()};
}

StatusOr<Shape> NmsShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckFloat(*node.operands[NmsOperands::kBoxes], "boxes", 3));
  RETURN_IF_ERROR(CheckFloat(*node.operands[NmsOperands::kScores], "scores", 3));
  RETURN_IF_ERROR(CheckFloat(*node.operands[NmsOperands::kIou], "IoU threshold", 0));
  const NmsOperands optional(node);
  for (int i = NmsOperands::kIou + 1; i < std::ssize(node.operands); ++i) {
    if (node.operands[i]->type.rank() != 0 || (i != optional.threshold && i != optional.most))
      return InvalidArgumentError("after the IoU it takes one float and one integer, as scalars");
  }
  const Shape &boxes = node.operands[NmsOperands::kBoxes]->type.shape,
              &scores = node.operands[NmsOperands::kScores]->type.shape;
  valid.Require({"the length of a box", boxes[2], kEquals, 4});
  valid.Require({"the image count of the scores", scores[0], kEquals, boxes[0]});
  valid.Require({"the number of scores, one for each box,", scores[2], kEquals, boxes[1]});
  valid.Require({"the limit", node.get(attr::kLimit), kAtLeast, 0});
  return Shape{node.get(attr::kCount), 3};
}

// Stable, so that of equal values the first comes first.
template <class T>
Ints Ranked(const std::vector<T>& row, bool largest) {
  Ints order(row.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t i) {
    return largest ? ~selection::KeyOf(row[i]) : selection::KeyOf(row[i]);
  });
  return order;
}

template <class T>
Ints Choose(const Node& node, const std::vector<T>& row) {
  if (node.is(op::kTopK)) return Ranked(row, node.get(attr::kLargest));
  const selection::Search search = SearchOf(node);
  int64_t best = 0;
  for (int64_t i = 1; i < std::ssize(row); ++i) {
    if (search.Replaces(row[i], row[best])) best = i;
  }
  return {best};
}

template <class T>
std::vector<T> RowOf(const Tensor& tensor, Ints index, int64_t axis) {
  std::vector<T> row;
  for (index[axis] = 0; index[axis] < tensor.shape[axis]; ++index[axis])
    row.push_back(tensor.at<std::conditional_t<std::is_integral_v<T>, int64_t, float>>(index));
  return row;
}

void EvaluateAlongAxis(Evaluation& e) {
  const Tensor& x = e.operands[0];
  const int64_t axis = e.node.get(attr::kAxis);
  Ints rows = e.result.shape;
  rows[axis] = 1;
  ForEachIndex(rows, [&](Ints index) {
    Ints chosen = IsFloat(x.dtype) ? Choose(e.node, RowOf<float>(x, index, axis))
                                   : Choose(e.node, RowOf<long long>(x, index, axis));
    chosen.resize(e.result.shape[axis]);
    for (const int64_t position : chosen) {
      e.result.at<int64_t>(index) = position;
      ++index[axis];
    }
  });
}

void AddRow(Evaluation& e, const Ints& row) {
  std::ranges::copy(row, &e.result.at<int64_t>({e.count++}));
}

void EvaluateNonZero(Evaluation& e) {
  const Tensor& x = e.operands[0];
  ForEachIndex(x.shape, [&](const Ints& index) {
    if (IsFloat(x.dtype) ? x.at<float>(index) != 0 : x.at<int64_t>(index) != 0) AddRow(e, index);
  });
}

void EvaluateNms(Evaluation& e) {
  const Tensor &boxes = e.operands[NmsOperands::kBoxes], &scores = e.operands[NmsOperands::kScores];
  const float iou = e.operands[NmsOperands::kIou].at<float>({});
  const NmsOperands optional(e.node);
  int64_t limit = e.node.get(attr::kLimit).Evaluate(e.bindings);
  if (optional.most != 0) limit = std::min(limit, e.operands[optional.most].at<int64_t>({}));
  ForEachIndex({scores.shape[0], scores.shape[1], 1}, [&](const Ints& list) {
    const std::vector<float> row = RowOf<float>(scores, list, 2);
    std::vector<selection::Box> kept;
    for (const int64_t i : Ranked(row, true)) {
      if (std::ssize(kept) >= limit) break;
      if (optional.threshold != 0 && !(row[i] > e.operands[optional.threshold].at<float>({})))
        continue;
      const float* c = &boxes.at<float>({list[0], i});
      const auto box = selection::MakeBox(e.node.get(attr::kBoxes), c[0], c[1], c[2], c[3]);
      const auto hides = [&](const selection::Box& other) { return Overlap(other, box, iou); };
      if (std::ranges::any_of(kept, hides)) continue;
      kept.push_back(box);
      AddRow(e, {list[0], list[1], i});
    }
  });
}

// None of their operands is a map, so the passes leave each its layout and its precision.
OpDef Selection(OpDef op, decltype(OpDef::bound) bound = nullptr) {
  op.count_maps = [](const Node&) { return 0; };
  op.result = DType::kI64;
  op.bound = bound;
  return op;
}

}  // namespace

NmsOperands::NmsOperands(const Node& nms) {
  for (int i = kIou + 1; i < std::ssize(nms.operands); ++i)
    (IsFloat(nms.operands[i]->type.dtype) ? threshold : most) = i;
}

Dim MostPerClass(const Node& nms) {
  const Dim &boxes = nms.operands[NmsOperands::kScores]->type.shape[2],
            &limit = nms.get(attr::kLimit);
  return limit.constant().value_or(0) >= kMaxExtent ? boxes : Min(boxes, limit);
}

std::vector<OpDef> SelectionOps() {
  const AttributeDef axis(attr::kAxis, 0), count(attr::kCount, 0), largest(attr::kLargest, true);
  return {
      Selection({op::kArgMax,
                 OpKind::kAnchor,
                 "x",
                 "The [index](selection.md#arg_max) of the largest or least element along `axis`, "
                 "which keeps an extent of 1",
                 {axis, largest, {attr::kLast, false}, {attr::kSkipsNan, false}},
                 AlongAxisShape,
                 EvaluateAlongAxis}),
      Selection({op::kTopK,
                 OpKind::kAnchor,
                 "x",
                 "The [indices](selection.md#top_k) of the `count` largest or least elements along "
                 "`axis`, in order",
                 {axis, count, largest},
                 AlongAxisShape,
                 EvaluateAlongAxis}),
      Selection({op::kNonZero,
                 OpKind::kAnchor,
                 "x",
                 "A row with the [index](selection.md#nonzero) of each element that is not 0. It "
                 "defines the symbol `count`",
                 {count},
                 NonZeroShape,
                 EvaluateNonZero},
                [](const Node& node) { return Product(node.data().type.shape); }),
      Selection(
          {op::kNms,
           OpKind::kAnchor,
           "boxes, scores, iou, [threshold], [most]",
           "A row of image, class and box for each box that [non-maximum "
           "suppression](selection.md#nms) keeps. It defines the symbol `count`",
           {count, {attr::kLimit, kMaxExtent}, {attr::kBoxes, selection::BoxFormat::kCorners}},
           NmsShape,
           EvaluateNms},
          [](const Node& node) {
            const Shape& scores = node.operands[NmsOperands::kScores]->type.shape;
            return scores[0] * scores[1] * MostPerClass(node);
          }),
  };
}

}  // namespace detfuse
