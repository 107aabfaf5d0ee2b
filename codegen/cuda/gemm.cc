#include "codegen/cuda/gemm.h"

#include <numeric>

namespace detfuse {

Lanes GemmLanes(const Node& conv, const View& view, const LaneLimits& limits) {
  // Copies to shared memory move at least 4 bytes, even for a single channel.
  View padded = view;
  if (view.shape[1] == 1 && view.dtype != DType::kF32) {
    padded.shape[1] = 2;
    padded.strides[1] = padded.defaults.strides[1] = 1;
  }
  const Dim channels = conv.operands[1]->type.shape[1] * conv.get(attr::kGroups);
  int limit = WithinGroup(channels, conv.get(attr::kGroups), limits.load);
  if (conv.is(op::kDeformConv)) limit = WithinGroup(channels, conv.get(attr::kOffsetGroups), limit);
  return WidestLanes(padded, 1, limit, limits);
}

Gemm::Gemm(const Schedule& schedule)
    : pixels(schedule.shape()[0]),
      groups(schedule.anchor->get(attr::kGroups)),
      element_bytes(SizeOf(schedule.anchor->data().type.dtype)),
      transposed(schedule.anchor->is(op::kConvTranspose)),
      copies_pixels(schedule.prologue.nodes.empty() && !schedule.anchor->is(op::kDeformConv)) {
  const Ints extents = Evaluate(schedule.anchor_loads[1].view.shape, {});
  filters = extents[0] / groups;
  depth = extents[1];
  const Window window = WindowOf(*schedule.anchor);
  for (const WindowAxis& axis : window) {
    const int64_t step = transposed ? axis.stride : 1;
    pixels = pixels * CeilDiv(axis.out, step);
    phases *= step;
    (&axis == &window[0] ? taps_y : taps_x) =
        CountTiles(axis.taps.Evaluate({}), step / std::gcd(step, axis.dilation));
  }
}

}  // namespace detfuse
