#include "ops/indexing.h"

namespace detfuse {
namespace {

StatusOr<Shape> GridSampleShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckFloat(node.data(), "map", 4));
  RETURN_IF_ERROR(CheckFloat(*node.operands[1], "grid", 4));
  const Shape &map = node.data().type.shape, &grid = node.operands[1]->type.shape;
  valid.Require({"axis 0 of the grid", grid[0], Condition::Relation::kEquals, map[0]});
  valid.Require({"axis 3 of the grid", grid[3], Condition::Relation::kEquals, 2});
  return Shape{map[0], map[1], grid[1], grid[2]};
}

void EvaluateGridSample(Evaluation& e) {
  const Tensor &map = e.operands[0], &points = e.operands[1];
  const GridMode mode = e.node.get(attr::kGridMode);
  const grid::Axis down{mode, e.node.get(attr::kGridPadding), e.node.get(attr::kAligned),
                        map.shape[2]};
  const grid::Axis across{mode, down.padding, down.aligned, map.shape[3]};
  ForEachIndex({points.shape[0], points.shape[1], points.shape[2]}, [&](const Ints& at) {
    const float* point = &points.at<float>(at);
    const grid::Taps x = across.At(point[0]), y = down.At(point[1]);
    float* out = &e.result.at<float>({at[0], 0, at[1], at[2]});
    for (int64_t c = 0; c < map.shape[1]; ++c) {
      const float* plane = map.as<float>() + at[0] * map.strides[0] + c * map.strides[1];
      double sum = 0;
      for (int r = 0; r < static_cast<int>(mode); ++r) {
        for (int s = 0; s < static_cast<int>(mode); ++s) {
          if (y.pixel[r] < 0 || x.pixel[s] < 0) continue;
          sum += double{y.weight[r]} * x.weight[s] * plane[y.pixel[r] * map.shape[3] + x.pixel[s]];
        }
      }
      out[c * e.result.strides[1]] = static_cast<float>(sum);
    }
  });
}

}  // namespace

OpDef GridSampleOp() {
  return {op::kGridSample,
          OpKind::kAnchor,
          "map, grid",
          "Samples the feature map at each (x, y) of a grid of shape `[n,h,w,2]`. -1 and 1 are the "
          "edges of the feature map or, with `aligned`, the centres of its outermost pixels. A NaN "
          "coordinate counts as minus infinity",
          {{attr::kGridMode, GridMode::kLinear},
           {attr::kGridPadding, GridPadding::kZeros},
           {attr::kAligned, false}},
          GridSampleShape,
          EvaluateGridSample};
}

}  // namespace detfuse
