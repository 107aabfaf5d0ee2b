// Reading and writing by computed indices, and running sums.
#pragma once

#include "ir/builder.h"
#include "ops/device/grid_taps.cuh"
#include "ops/ops.h"

namespace detfuse {
namespace op {

/// `gather(x, indices, ...) {axis}` is `take_along_dim`. Further indices are for the next axes.
/// `scatter(x, updates, indices, ...) {axis, mode}` writes where that would read.
/// `grid_sample(map, grid) {mode, padding, aligned}` and `cumsum(x) {axis, exclusive, reverse}` are
/// as in ONNX.
inline constexpr OpId kCumSum("cumsum"), kGather("gather"), kGridSample("grid_sample"),
    kScatter("scatter");

}  // namespace op

enum class ScatterMode { kReplace, kAdd, kMul, kMin, kMax };
inline constexpr Named<ScatterMode> kScatterModes[] = {{ScatterMode::kReplace, "replace"},
                                                       {ScatterMode::kAdd, "add"},
                                                       {ScatterMode::kMul, "mul"},
                                                       {ScatterMode::kMin, "min"},
                                                       {ScatterMode::kMax, "max"}};

/// What joins an element and its update, unless that replaces it.
inline std::optional<FormulaKind> StepOf(ScatterMode mode) {
  using enum FormulaKind;
  constexpr std::optional<FormulaKind> kSteps[] = {{}, kAdd, kMul, kMin, kMax};
  return kSteps[static_cast<int>(mode)];
}

using GridMode = grid::Mode;
inline constexpr Named<GridMode> kGridModes[] = {
    {GridMode::kLinear, "linear"}, {GridMode::kNearest, "nearest"}, {GridMode::kCubic, "cubic"}};

using GridPadding = grid::Padding;
inline constexpr Named<GridPadding> kGridPaddings[] = {{GridPadding::kZeros, "zeros"},
                                                       {GridPadding::kBorder, "border"},
                                                       {GridPadding::kReflection, "reflection"}};

namespace attr {

inline constexpr AttributeId<bool> kExclusive{"exclusive"}, kReverse{"reverse"};
inline constexpr AttributeId<ScatterMode> kScatterMode{"mode", kScatterModes};
inline constexpr AttributeId<GridMode> kGridMode{"mode", kGridModes};
inline constexpr AttributeId<GridPadding> kGridPadding{"padding", kGridPaddings};

}  // namespace attr

OpDef GridSampleOp();

/// The first operand of a gather or a scatter that holds indices.
inline int FirstIndices(const Node& node) { return node.is(op::kScatter) ? 2 : 1; }

/// How many axes, from `axis` on, a gather or a scatter indexes.
inline int CountIndexed(const Node& node) { return node.operands.size() - FirstIndices(node); }

inline bool IsIndexed(const Node& node, int axis) {
  return axis >= node.get(attr::kAxis) && axis < node.get(attr::kAxis) + CountIndexed(node);
}

/// Whether only a run can show that the indices of a gather or a scatter are in range. That is not
/// so for constants, which its shape rule checks, nor for what a selection found along the same
/// axis.
bool MayMeetBadIndex(const Node& node);

/// The shape in which a gather over `shape` reads its `x`.
template <class Extents>
Extents GatheredShape(const Node& gather, Extents shape, const Extents& x) {
  const int64_t first = gather.get(attr::kAxis);
  std::copy_n(x.begin() + first, CountIndexed(gather), shape.begin() + first);
  return shape;
}

/// NumPy's `x[:, i, j]`, where `i` is for `axis`. The indices broadcast with each other, and their
/// shape replaces the axes that they index. Their first `batch` axes are those of `x`.
StatusOr<Node*> Index(Builder& builder, Node* x, const std::vector<Node*>& indices, int64_t axis,
                      int64_t batch = 0);

/// ONNX's Gather, and `numpy.take`.
inline StatusOr<Node*> Take(Builder& builder, Node* x, Node* indices, int64_t axis) {
  return Index(builder, x, {indices}, axis);
}

/// `x` after NumPy's `x[:, i, j] = updates`, where `updates` has the shape of `x[:, i, j]`.
StatusOr<Node*> IndexPut(Builder& builder, Node* x, const std::vector<Node*>& indices, int64_t axis,
                         Node* updates, ScatterMode mode = ScatterMode::kReplace);

}  // namespace detfuse
