// RoIAlign in its dialects.
#include <algorithm>

#include "frontend/onnx/node.h"

namespace detfuse {
namespace {

// `attributes` holds what the dialects disagree on.
StatusOr<Node*> Pool(Import& node, Node* boxes, Node* batch, Attributes attributes) {
  attributes.Set(attr::kSize, Ints{node.Int("output_height", 1), node.Int("output_width", 1)});
  attributes.Set(attr::kScale, node.Float("spatial_scale", 1));
  attributes.Set(attr::kRatio, std::max<int64_t>(node.Int("sampling_ratio", 0), 0));
  return node.Add(op::kRoiAlign, {boxes, batch, node.inputs[0]}, attributes);
}

// Each row of input 1 is a batch index and then a box.
StatusOr<Node*> PoolIndexedBoxes(Import& node, Attributes attributes) {
  if (node.rank(1) != 2 || node.shape(1)[1].constant().value_or(5) != 5) {
    return InvalidArgumentError("its boxes must be Kx5, not ", node.inputs[1]->type);
  }
  const Dim count = node.shape(1)[0];
  ASSIGN_OR_RETURN(Node * rois, node.Reshape(node.inputs[1], {count, 5}));
  ASSIGN_OR_RETURN(Node * boxes, node.Slice(rois, 1, 1, 4));
  ASSIGN_OR_RETURN(Node * batch, node.Slice(rois, 1, 0, 1));
  ASSIGN_OR_RETURN(batch, node.Reshape(batch, {count}));
  return Pool(node, boxes, batch, std::move(attributes));
}

StatusOr<Node*> RoiAlign(Import& node) {
  std::vector<std::string> shifts = {"output_half_pixel", "half_pixel"};
  // mmdeploy writes `aligned` for the mode.
  if (node.Int("aligned", node.opset >= 16) != 0) std::ranges::reverse(shifts);
  ASSIGN_OR_RETURN(const std::string shift, node.Word("coordinate_transformation_mode", shifts));
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"avg", "max"}));
  return Pool(node, node.inputs[1], node.inputs[2],
              {{attr::kAligned, shift == "half_pixel"},
               {attr::kRoiMode, mode == "max" ? roi::Mode::kMaxCorner : roi::Mode::kAverage}});
}

StatusOr<Node*> MmcvRoiAlign(Import& node) {
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"avg", "max"}));
  return PoolIndexedBoxes(
      node, {{attr::kAligned, node.Int("aligned", 1) != 0},
             {attr::kRoiMode, mode == "max" ? roi::Mode::kMaxSample : roi::Mode::kAverage}});
}

StatusOr<Node*> PsRoiAlign(Import& node) {
  return PoolIndexedBoxes(node, {{attr::kAligned, true}, {attr::kPositionSensitive, true}});
}

}  // namespace

OnnxRules RoiRules() {
  return {
      {"RoiAlign",
       {3, 3, RoiAlign, "roi_align", "Aligned by default from opset 16. `max` is `max_corner`"}},
      {"mmcv::MMCVRoiAlign",
       {2, 2, MmcvRoiAlign, "roi_align", "Kx5 boxes, aligned by default. `max` is `max_sample`"}},
      {"detfuse::PsRoiAlign",
       {2, 2, PsRoiAlign, "roi_align",
        "torchvision's `ps_roi_align`, for which ONNX has no operator; see "
        "[RoIAlign](roi.md#position-sensitive)"}},
  };
}

}  // namespace detfuse
