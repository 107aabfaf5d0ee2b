#include "codegen/cuda/gemm.h"

#include <numeric>

namespace detfuse {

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
        Covering(axis.taps.Evaluate({}), step / std::gcd(step, axis.dilation));
  }
}

}  // namespace detfuse
