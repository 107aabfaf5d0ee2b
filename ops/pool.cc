// Max and average pooling.
#include <cmath>

#include "ops/ops.h"
#include "ops/window.h"

namespace detfuse {
namespace {

StatusOr<Shape> PoolShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckFloat(*node.operands[0], "map", 4));
  RETURN_IF_ERROR(CheckList(node, attr::kKernel, 2, 1));
  return WindowShape(node, node.operands[0]->type.shape[1], valid);
}

void EvaluatePool(Evaluation& e) {
  const auto axes = AxesOf(e);
  const KnownAxis &y = axes[0], &x = axes[1];
  const Tensor& map = e.operands[0];
  const bool averages = e.node.is(op::kAvgPool), padded = averages && e.node.get(attr::kCountPads);
  const auto counted = [&](const KnownAxis& axis, int64_t output) -> double {
    return padded ? axis.TapsBefore(output, axis.in + axis.far_pad)
                  : axis.TapsBefore(output, axis.in) - axis.TapsBefore(output, 0);
  };
  float* out = e.result.as<float>();
  ForEachIndex(e.result.shape, [&](const Ints& i) {
    const float* channel = map.as<float>() + i[0] * map.strides[0] + i[1] * map.strides[1];
    float best = -INFINITY;
    double sum = 0;
    for (int64_t r = y.TapsBefore(i[2], 0); r < y.TapsBefore(i[2], y.in); ++r) {
      for (int64_t s = x.TapsBefore(i[3], 0), end = x.TapsBefore(i[3], x.in); s < end; ++s) {
        const float value = channel[y.At(i[2], r) * x.in + x.At(i[3], s)];
        if (value > best || std::isnan(value)) best = value;
        sum += value;
      }
    }
    *out++ = averages ? sum / std::max(counted(y, i[2]) * counted(x, i[3]), 1.0) : best;
  });
}

}  // namespace

std::vector<OpDef> PoolOps() {
  return {
      {op::kMaxPool, OpKind::kAnchor, "map", "2-D. Padding takes no part",
       WithWindow({{attr::kKernel, Ints{}}, {attr::kCeil, false}}), PoolShape, EvaluatePool,
       kPools | kAllowsPrologue},
      {op::kAvgPool, OpKind::kAnchor, "map", "2-D. Padding adds to the divisor if `count_pads`",
       WithWindow({{attr::kKernel, Ints{}}, {attr::kCeil, false}, {attr::kCountPads, false}}),
       PoolShape, EvaluatePool, kPools | kAllowsPrologue},
  };
}

}  // namespace detfuse
