#include "passes/analysis/lane_check.h"

#include <algorithm>

namespace detfuse {

using enum Condition::Relation;

Decision CheckContiguous(const View& view, int axis) {
  Decision decision = Decision::Yes();
  if (view.shape[axis] == 1) return decision;
  if (view.defaults.strides[axis] != 1)
    return Decision::No("axis ", axis, " of ", view.label, " is not contiguous");
  decision.Require({Cat("stride ", axis, " of ", view.label), view.strides[axis], kEquals, 1});
  return decision;
}

Decision CheckLanes(const View& view, int axis, int lanes) {
  const auto stride_of = [&](size_t i) { return Cat("stride ", i, " of ", view.label); };
  const Decision contiguous = CheckContiguous(view, axis);
  Decision decision = contiguous;
  // A guard that the default strides would break is no use, so both are checked.
  for (const Indexing* each : std::array<const Indexing*, 2>{&view.defaults, &view}) {
    if (decision) decision = contiguous;
    for (int i = 0; i < std::ssize(view.shape); ++i) {
      if (i == axis || view.shape[i] == 1) continue;
      decision.Require({stride_of(i), each->strides[i], kMultipleOf, lanes});
    }
    if (view.boundary && each == &view) {
      const int bytes = lanes * SizeOf(view.dtype);
      decision.Require({Cat("the address of ", view.label, " modulo ", bytes),
                        view.address() - view.address() / bytes * bytes, kEquals, 0});
    } else {
      decision.Require({Cat("the offset into ", view.label), each->offset, kMultipleOf, lanes});
    }
  }
  return decision;
}

Lanes WidestLanes(const View& view, int axis, int limit, const LaneLimits& limits) {
  const auto allows = [&](const Decision& decision) {
    return decision && (limits.allow_guard || decision.guard().empty());
  };
  if (limits.register_lanes > 0) {
    const Decision decision = CheckContiguous(view, axis);
    if (!allows(decision) || limit == 1 || view.shape[axis] == 1) return {};
    return {limits.register_lanes, decision.guard()};
  }
  Lanes lanes{std::min(limit, 16 / SizeOf(view.dtype))};
  const int64_t extent = view.shape[axis].constant().value_or(kMaxExtent);
  while (lanes.count > 1 && lanes.count / 2 >= extent) lanes.count /= 2;
  for (; lanes.count > 1; lanes.count /= 2) {
    const Decision decision = CheckLanes(view, axis, lanes.count);
    if (allows(decision)) {
      lanes.guard = decision.guard();
      break;
    }
    if (lanes.reason.empty() && view.defaults.strides[axis] == 1) lanes.reason = decision.reason();
  }
  return lanes;
}

}  // namespace detfuse
