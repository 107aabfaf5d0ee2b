#include "passes/lane_check.h"

#include <algorithm>

namespace detfuse {

using enum Condition::Relation;

Decision CheckLanes(const View& view, int axis, int lanes) {
  const auto stride_of = [&](size_t i) { return Cat("stride ", i, " of ", view.label); };
  const bool steps = view.shape[axis] != 1;
  if (steps && view.usual.strides[axis] != 1) {
    return Decision::No("axis ", axis, " of ", view.label, " is not contiguous");
  }
  Decision decision = Decision::Yes();
  // A guard that the usual layout would break is no use, so both maps are checked.
  for (const View::Map* map : {&view.usual, &view.map}) {
    if (decision) decision = Decision::Yes();
    if (steps) decision.Require({stride_of(axis), map->strides[axis], kEquals, 1});
    for (int i = 0; i < std::ssize(view.shape); ++i) {
      if (i == axis || view.shape[i] == 1) continue;
      decision.Require({stride_of(i), map->strides[i], kMultipleOf, lanes});
    }
    if (view.edge && map == &view.map) {
      const int bytes = lanes * SizeOf(view.dtype);
      decision.Require({Cat("the address of ", view.label, " modulo ", bytes),
                        view.address() - view.address() / bytes * bytes, kEquals, 0});
    } else {
      decision.Require({Cat("the offset into ", view.label), map->offset, kMultipleOf, lanes});
    }
  }
  return decision;
}

Lanes WidestLanes(const View& view, int axis, int limit, bool allow_guard) {
  Lanes lanes{std::min(limit, 16 / SizeOf(view.dtype))};
  const int64_t extent = view.shape[axis].constant().value_or(kMaxExtent);
  while (lanes.count > 1 && lanes.count / 2 >= extent) lanes.count /= 2;
  for (; lanes.count > 1; lanes.count /= 2) {
    const Decision decision = CheckLanes(view, axis, lanes.count);
    if (decision && (allow_guard || decision.guard().empty())) {
      lanes.guard = decision.guard();
      break;
    }
    if (lanes.reason.empty() && view.usual.strides[axis] == 1) lanes.reason = decision.reason();
  }
  return lanes;
}

}  // namespace detfuse
