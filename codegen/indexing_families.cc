#include "codegen/indexing_families.h"

namespace detfuse {
namespace {

// Along the result's memory, with what lanes the first `count` operands have there.
int ScheduleAlongResult(Schedule& schedule, const LaneLimits& limits, int count,
                        bool (*has_runs)(const Schedule&)) {
  ChooseAxes(schedule, false);
  schedule.second_axis = schedule.axis;
  if (!has_runs(schedule) && limits.register_lanes == 0) return 1;
  for (Access& load : std::span(schedule.anchor_loads).first(count)) {
    schedule.load_lanes = std::max(
        schedule.load_lanes, ChooseAccessLanes(schedule, load, schedule.axis, limits.load, limits));
  }
  return kMaxLanes;
}

int ScheduleScatter(Schedule& schedule, const LaneLimits& limits) {
  return ScheduleAlongResult(schedule, limits, 2,
                             [](const Schedule& it) { return ScattersRows(it, it.axis); });
}

// A GPU has more use for a thread for each line than for vectors of lines.
int ScheduleCumSum(Schedule& schedule, const LaneLimits& limits) {
  return ScheduleAlongResult(schedule, limits, 1, [](const Schedule&) { return false; });
}

int ScheduleGridSample(Schedule& schedule, const LaneLimits& limits) {
  schedule.axis = 1;
  schedule.second_axis = 3;
  schedule.load_lanes = ChooseAccessLanes(schedule, schedule.maps()[0], 1, limits.load, limits);
  if (limits.register_lanes > 0) return kMaxLanes;
  ChooseAxes(schedule, false);
  return schedule.load_lanes;
}

}  // namespace

std::vector<Access> ScatterIndices(const Schedule& schedule) {
  const std::span loads(schedule.anchor_loads);
  return ListOf(loads.subspan(FirstIndices(*schedule.anchor)), [&](const Access& load) {
    return Access{load.value, 0, Broadcast(load.view, loads[1].view.shape, 0)};
  });
}

bool ScattersRows(const Schedule& schedule, int axis) {
  const auto is_fixed = [&](const Access& indices) { return indices.view.strides[axis] == 0; };
  return !IsIndexed(*schedule.anchor, axis) &&
         schedule.anchor_loads[1].view.shape[axis] == schedule.shape()[axis] &&
         std::ranges::all_of(ScatterIndices(schedule), is_fixed);
}

void AddIndexFamilies(std::vector<Family>& table, const IndexEmitters& emitters) {
  AddForEach(table, {op::kScatter},
             {.features = kNoEpilogue, .schedule = ScheduleScatter, .emit = emitters.scatter});
  AddForEach(table, {op::kCumSum},
             {.features = kNoEpilogue, .schedule = ScheduleCumSum, .emit = emitters.cumsum});
  AddForEach(table, {op::kGridSample},
             {.needs_vectors = [](const Node&, int) { return true; },
              .schedule = ScheduleGridSample,
              .emit = emitters.grid_sample});
}

}  // namespace detfuse
