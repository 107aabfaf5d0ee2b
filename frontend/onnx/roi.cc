// RoIAlign and RoIPool in their dialects.
#include <algorithm>

#include "frontend/onnx/node.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

// Adds what the dialects of RoIAlign agree on.
Attributes WithSampling(Import& node, Attributes attributes) {
  attributes.Set(attr::kSize, Ints{node.Int("output_height", 1), node.Int("output_width", 1)});
  attributes.Set(attr::kScale, node.Float("spatial_scale", 1));
  attributes.Set(attr::kRatio, std::max<int64_t>(node.Int("sampling_ratio", 0), 0));
  return attributes;
}

// Each row of input 1 is a batch index and then a box.
StatusOr<Node*> PoolIndexedBoxes(Import& node, Attributes attributes, int64_t columns = 5) {
  if (node.rank(1) != 2 || node.shape(1)[1].constant().value_or(columns) != columns) {
    return InvalidArgumentError("its boxes must be Kx", columns, ", not ", node.inputs[1]->type);
  }
  const Dim count = node.shape(1)[0];
  ASSIGN_OR_RETURN(Node * rois, node.Reshape(node.inputs[1], {count, columns}));
  ASSIGN_OR_RETURN(Node * boxes, node.Slice(rois, 1, 1, columns - 1));
  ASSIGN_OR_RETURN(Node * batch, node.Slice(rois, 1, 0, 1));
  ASSIGN_OR_RETURN(batch, node.Reshape(batch, {count}));
  return node.Add(op::kRoiAlign, {boxes, batch, node.inputs[0]}, std::move(attributes));
}

StatusOr<Node*> RoiAlign(Import& node) {
  std::vector<std::string> shifts = {"output_half_pixel", "half_pixel"};
  // mmdeploy writes `aligned` for the mode.
  if (node.Int("aligned", node.opset >= 16) != 0) std::ranges::reverse(shifts);
  ASSIGN_OR_RETURN(const std::string shift, node.Word("coordinate_transformation_mode", shifts));
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"avg", "max"}));
  return node.Add(op::kRoiAlign, {node.inputs[1], node.inputs[2], node.inputs[0]},
                  WithSampling(node, {{attr::kAligned, shift == "half_pixel"},
                                      {attr::kRoiMode, mode == "max" ? roi::Mode::kMaxCorner
                                                                     : roi::Mode::kAverage}}));
}

StatusOr<Node*> MmcvRoiAlign(Import& node) {
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"avg", "max"}));
  return PoolIndexedBoxes(
      node, WithSampling(node, {{attr::kAligned, node.Int("aligned", 1) != 0},
                                {attr::kRoiMode,
                                 mode == "max" ? roi::Mode::kMaxSample : roi::Mode::kAverage}}));
}

StatusOr<Node*> PsRoiAlign(Import& node) {
  return PoolIndexedBoxes(
      node, WithSampling(node, {{attr::kAligned, true}, {attr::kPositionSensitive, true}}));
}

StatusOr<Node*> MmcvRoiAlignRotated(Import& node) {
  const Attributes attributes = {{attr::kRotated, true},
                                 {attr::kAligned, node.Int("aligned", 1) != 0},
                                 {attr::kAngleScale, node.Int("clockwise", 0) != 0 ? -1.0f : 1.0f}};
  return PoolIndexedBoxes(node, WithSampling(node, attributes), 6);
}

StatusOr<Node*> MaxRoiPool(Import& node) {
  return PoolIndexedBoxes(node, {{attr::kSize, node.List("pooled_shape", {})},
                                 {attr::kScale, node.Float("spatial_scale", 1)},
                                 {attr::kRoiPool, RoiPool::kTorchvision}});
}

}  // namespace

OnnxRules RoiRules() {
  return {
      {"RoiAlign",
       {3, 3, RoiAlign, "roi_align",
        "From opset 16 the default is `aligned=true`. The mode `max` becomes "
        "[`max_corner`](roi.md#sampling)"}},
      {"mmcv::MMCVRoiAlign",
       {2, 2, MmcvRoiAlign, "roi_align",
        "Boxes are Kx5, and the default is `aligned=true`. The mode `max` becomes "
        "[`max_sample`](roi.md#sampling)"}},
      {"mmcv::MMCVRoIAlignRotated",
       {2, 2, MmcvRoiAlignRotated, "roi_align",
        "Kx6 boxes with angles in radians, aligned by default"}},
      {"MaxRoiPool", {2, 2, MaxRoiPool, "roi_align", "It is `roi_pool=torchvision`"}},
      {"detfuse::PsRoiAlign",
       {2, 2, PsRoiAlign, "roi_align",
        "torchvision's `ps_roi_align`, for which ONNX has no operator; see "
        "[RoIAlign](roi.md#position-sensitive)"}},
  };
}

}  // namespace detfuse
