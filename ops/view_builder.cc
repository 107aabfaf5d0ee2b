#include "ops/view_builder.h"

#include <algorithm>

#include "ops/ops.h"

namespace detfuse {
namespace {

// Bounds the work of one fold, and the depth of its recursion.
constexpr size_t kMaxPieces = 256;

std::vector<int> WideAxes(const Shape& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) axes.push_back(axis);
  }
  return axes;
}

// For each cut of `axes`, the number of elements before it and after it.
std::vector<std::pair<Dim, Dim>> Cuts(const Shape& shape, const std::vector<int>& axes) {
  std::vector<std::pair<Dim, Dim>> cuts(axes.size() + 1, {1, 1});
  for (size_t i = 0, back = axes.size(); i < axes.size(); ++i, --back) {
    cuts[i + 1].first = cuts[i].first * shape[axes[i]];
    cuts[back - 1].second = cuts[back].second * shape[axes[back - 1]];
  }
  return cuts;
}

StatusOr<Node*> AddFolded(Builder& builder, OpId op, std::vector<Node*> operands,
                          Attributes attributes) {
  ASSIGN_OR_RETURN(Node * node, builder.Add(Op(op), std::move(operands), std::move(attributes)));
  ASSIGN_OR_RETURN(Node * folded, FoldView(builder, *node));
  return folded ? folded : node;
}

// Whether `node` is a concat of few pieces, nested ones included, that converts none of them.
bool IsSmallConcat(const Node& node) {
  Nodes pending = {&node};
  for (size_t i = 0; i < pending.size() && pending.size() <= kMaxPieces; ++i) {
    const Node& piece = *pending[i];
    if (piece.type.dtype != node.type.dtype) return false;
    if (piece.is(op::kConcat, op::kReshape))
      pending.insert(pending.end(), piece.operands.begin(), piece.operands.end());
  }
  return node.is(op::kConcat) && pending.size() <= kMaxPieces;
}

struct Range {
  int64_t axis;
  Dim start, count;
  int64_t step;

  explicit Range(const Node& slice)
      : axis(slice.get(attr::kAxis)),
        start(slice.get(attr::kStart)),
        count(slice.get(attr::kCount)),
        step(slice.get(attr::kStep)) {}
  StatusOr<Node*> Of(Builder& builder, Node* x) const {
    return Slice(builder, x, axis, start, count, step);
  }
};

// A concat that is cut up again need never be built.
StatusOr<Node*> SliceConcat(Builder& builder, Range range, const Node& concat) {
  const int64_t along = concat.get(attr::kAxis);
  std::vector<Node*> pieces;
  if (range.axis != along) {
    if (concat.type.rank() > 2) return nullptr;  // Only for lists of boxes: maps would be copied.
    ASSIGN_OR_RETURN(pieces,
                     TryListOf(concat.operands, [&](Node* x) { return range.Of(builder, x); }));
    return Concat(builder, pieces, along);
  }
  if (range.step < 0) return nullptr;
  const auto is_thin = [&](const Node* piece) { return piece->type.shape[along] == 1; };
  if (std::ranges::all_of(concat.operands, is_thin) && IsConstant({range.start, range.count})) {
    for (int64_t i = 0; i < *range.count.constant(); ++i)
      pieces.push_back(concat.operands[*range.start.constant() + i * range.step]);
    return pieces.empty() ? nullptr : Concat(builder, pieces, along);
  }
  for (Node* piece : concat.operands) {
    const Dim& extent = piece->type.shape[along];
    const Dim spare = extent - range.start - (range.count - 1) * range.step - 1;
    if (range.start.IsKnownNonNegative() && spare.IsKnownNonNegative())
      return range.Of(builder, piece);
    range.start = range.start - extent;
  }
  return nullptr;
}

StatusOr<Node*> FoldSlice(Builder& builder, const Node& node) {
  Node& x = *node.operands[0];
  Range range(node);
  if (range.start == 0 && range.count == x.type.shape[range.axis] && range.step == 1) return &x;
  if (x.is(op::kSlice) && x.get(attr::kAxis) == range.axis &&
      IsConstant({range.start, range.count, x.get(attr::kCount)})) {
    const Range first(x);
    const int64_t step = range.count == 1 ? 1 : SaturatingMul(first.step, range.step);
    if (std::abs(step) > kMaxExtent) return nullptr;
    return Slice(builder, x.operands[0], range.axis, first.start + range.start * first.step,
                 range.count, step);
  }
  if (IsSmallConcat(x)) return SliceConcat(builder, range, x);
  if (!x.is(op::kReshape) || !IsSmallConcat(*x.operands[0])) return nullptr;
  for (const auto& [from, to] : MatchAxes(x.operands[0]->type.shape, x.type.shape)) {
    if (from.size() != 1 || to.size() != 1 || to[0] != range.axis) continue;
    range.axis = from[0];
    ASSIGN_OR_RETURN(Node * cut, SliceConcat(builder, range, *x.operands[0]));
    return cut ? Reshape(builder, cut, node.type.shape) : nullptr;
  }
  return nullptr;
}

StatusOr<Node*> FoldConcat(Builder& builder, const Node& node) {
  Node& first = *node.operands[0];
  if (first.type.dtype != node.type.dtype) return nullptr;
  if (node.operands.size() == 1) return &first;
  // Neighbouring slices of one value are one slice. If that is all of it, it is written in place.
  const int64_t axis = node.get(attr::kAxis);
  const auto is_stretch = [&](const Node& piece) {
    return piece.is(op::kSlice) && Range(piece).axis == axis && Range(piece).step == 1;
  };
  std::vector<Node*> pieces;
  for (Node* piece : node.operands) {
    Node* last = pieces.empty() ? nullptr : pieces.back();
    if (last && is_stretch(*last) && is_stretch(*piece) && last->operands == piece->operands &&
        Range(*piece).start == Range(*last).start + Range(*last).count) {
      ASSIGN_OR_RETURN(pieces.back(), Slice(builder, last->operands[0], axis, Range(*last).start,
                                            Range(*last).count + Range(*piece).count));
    } else {
      pieces.push_back(piece);
    }
  }
  return pieces.size() == node.operands.size() ? nullptr : Concat(builder, pieces, axis);
}

StatusOr<Node*> FoldTranspose(Builder& builder, const Node& node) {
  Node& x = *node.operands[0];
  Ints perm = node.get(attr::kPerm);
  if (x.is(op::kTranspose)) {
    for (int64_t& axis : perm) axis = x.get(attr::kPerm)[axis];
    return Transpose(builder, x.operands[0], perm);
  }
  std::erase_if(perm, [&](int64_t axis) { return x.type.shape[axis] == 1; });
  return std::ranges::is_sorted(perm) ? Reshape(builder, &x, node.type.shape) : nullptr;
}

}  // namespace

std::vector<AxisMatch> MatchAxes(const Shape& from, const Shape& to) {
  const std::vector<int> a = WideAxes(from), b = WideAxes(to);
  const auto cuts_a = Cuts(from, a), cuts_b = Cuts(to, b);
  const auto agree = [](const Dim& x, const Dim& y) { return x == y && x != 0; };
  std::vector<AxisMatch> matches;
  size_t start_a = 0, start_b = 0;
  const auto close = [&](size_t i, size_t j) {
    matches.push_back({{a.begin() + std::exchange(start_a, i), a.begin() + i},
                       {b.begin() + std::exchange(start_b, j), b.begin() + j}});
  };
  for (size_t i = 1; i < a.size(); ++i) {
    for (size_t j = start_b + 1; j < b.size() && start_a < i; ++j) {
      if (agree(cuts_a[i].first, cuts_b[j].first) || agree(cuts_a[i].second, cuts_b[j].second))
        close(i, j);
    }
  }
  if (!a.empty() || !b.empty()) close(a.size(), b.size());
  return matches;
}

bool OnlySplits(const Shape& from, const Shape& to) {
  return std::ranges::all_of(MatchAxes(from, to),
                             [](const AxisMatch& match) { return match.from.size() <= 1; });
}

bool MovesUnitAxes(const Node& node) {
  if (!node.is(op::kReshape)) return false;
  Shape from = node.operands[0]->type.shape, to = node.type.shape;
  std::erase(from, 1);
  std::erase(to, 1);
  return from == to;
}

StatusOr<Node*> FoldView(Builder& builder, Node& node) {
  if (node.is(op::kSlice)) return FoldSlice(builder, node);
  if (node.is(op::kConcat)) return FoldConcat(builder, node);
  if (node.is(op::kTranspose)) return FoldTranspose(builder, node);
  Node& x = *node.operands[0];
  if (x.type.shape == node.type.shape) return &x;
  // The inner view's requirements must not be lost with it.
  if (x.op != node.op ||
      (x.is(op::kReshape) ? Product(x.type.shape) != Product(x.operands[0]->type.shape)
                          : Product(x.operands[0]->type.shape) != 1)) {
    return nullptr;
  }
  return AddFolded(builder, OpId(node.op->name), x.operands, {{attr::kShape, node.type.shape}});
}

StatusOr<Node*> Reshape(Builder& builder, Node* x, Shape shape) {
  return AddFolded(builder, op::kReshape, {x}, {{attr::kShape, std::move(shape)}});
}

StatusOr<Node*> Expand(Builder& builder, Node* x, Shape shape) {
  return AddFolded(builder, op::kExpand, {x}, {{attr::kShape, std::move(shape)}});
}

StatusOr<Node*> Transpose(Builder& builder, Node* x, Ints perm) {
  return AddFolded(builder, op::kTranspose, {x}, {{attr::kPerm, std::move(perm)}});
}

StatusOr<Node*> Concat(Builder& builder, std::vector<Node*> pieces, int64_t axis) {
  return AddFolded(builder, op::kConcat, std::move(pieces), {{attr::kAxis, axis}});
}

StatusOr<Node*> Slice(Builder& builder, Node* x, int64_t axis, Dim start, Dim count, int64_t step) {
  if (count == 1) step = 1;
  return AddFolded(builder, op::kSlice, {x},
                   {{attr::kAxis, axis},
                    {attr::kStart, std::move(start)},
                    {attr::kCount, std::move(count)},
                    {attr::kStep, step}});
}

}  // namespace detfuse
