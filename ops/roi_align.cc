#include "ops/roi_align.h"

#include <atomic>
#include <cmath>

#include "ops/ops.h"
#include "runtime/parallel.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

constexpr int kMaxRatio = 256;
constexpr std::string_view kModeNames[] = {"avg", "max_sample", "max_corner"};

StatusOr<Shape> RoiAlignShape(const Node& node, Requirements& requirements) {
  const Type& boxes = node.operands[kRoiBoxes]->type;
  const Type& batch = node.operands[kRoiBatch]->type;
  const Shape& map = node.operands[kRoiMap]->type.shape;
  RETURN_IF_ERROR(CheckFloat(*node.operands[kRoiBoxes], "boxes", 2));
  RETURN_IF_ERROR(CheckFloat(*node.operands[kRoiMap], "map", 4));
  if (IsFloat(batch.dtype) || batch.rank() != 1) {
    return Invalid("the batch indices must be integers of rank 1, not ", batch);
  }
  RETURN_IF_ERROR(CheckList(node, "size", 2, 1));
  if (const int64_t ratio = node.get<int64_t>("ratio"); ratio < 0 || ratio > kMaxRatio) {
    return Invalid("the sampling ratio is ", ratio, " but must be from 0 to ", kMaxRatio);
  }
  if (!std::isfinite(node.get<float>("scale"))) return Invalid("the scale is not finite");
  RETURN_IF_ERROR(requirements.Add({"the length of a box", boxes.shape[1], kEquals, 4}));
  RETURN_IF_ERROR(requirements.Add({"the number of batch indices, one for each of the rois,",
                                    batch.shape[0], kEquals, boxes.shape[0]}));
  const Ints& size = node.get<Ints>("size");
  return Shape{boxes.shape[0], map[1], size[0], size[1]};
}

void EvaluateRoiAlign(Evaluation& e) {
  const roi::Settings settings = RoiSettingsOf(e.node);
  const Tensor &batch = e.operands[kRoiBatch], &map = e.operands[kRoiMap];
  std::atomic<int64_t> invalid = 0;
  ParallelFor(e.result.shape[0], e.threads, [&](int64_t r) {
    float box[4];
    std::copy_n(e.operands[kRoiBoxes].as<float>() + 4 * r, 4, box);
    const int64_t image =
        batch.dtype == DType::kI64 ? batch.as<int64_t>()[r] : batch.as<int32_t>()[r];
    if (!roi::IsValid(box, image, map.shape[0])) {
      ++invalid;
      return;
    }
    const roi::Axis y(box[1], box[3], settings.bins_y, map.shape[2], settings);
    const roi::Axis x(box[0], box[2], settings.bins_x, map.shape[3], settings);
    float* out = e.result.as<float>() + r * e.result.strides[0];
    ForEachIndex({map.shape[1], settings.bins_y, settings.bins_x}, [&](const Ints& i) {
      const float* channel = map.as<float>() + image * map.strides[0] + i[0] * map.strides[1];
      *out++ = roi::PoolBin<double>(settings.mode, y, x, i[1], i[2], [&](int row, int column) {
        return channel[row * map.strides[2] + column];
      });
    });
  });
  e.invalid_boxes = invalid;
}

}  // namespace

roi::Settings RoiSettingsOf(const Node& node) {
  const Ints& size = node.get<Ints>("size");
  return {
      static_cast<int>(size[0]), static_cast<int>(size[1]),
      node.get<float>("scale"),  static_cast<int>(node.get<int64_t>("ratio")),
      node.get<bool>("aligned"), *FromName<roi::Mode>(kModeNames, node.get<std::string>("mode"))};
}

std::vector<OpDef> RoiOps() {
  const std::vector<AttributeDef> attributes = {
      {"size", Ints{}},
      {"scale", 1.0f},
      {"ratio", int64_t{0}},
      {"aligned", false},
      {"mode", "avg", {std::begin(kModeNames), std::end(kModeNames)}}};
  return {
      {"roi_align", OpKind::kAnchor, 3, 3, attributes, RoiAlignShape, EvaluateRoiAlign, kRoiMap}};
}

}  // namespace detfuse
