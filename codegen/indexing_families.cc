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

// Makes the last axis take in those before it that have no gaps, so that a row is one long run.
void MergeRowAxes(Schedule& schedule) {
  Shape& shape = schedule.body.shape;
  const int last = shape.size() - 1;
  const std::array views = {&schedule.anchor_loads[0].view, &schedule.anchor_loads[1].view,
                            &schedule.body.stores[0].view};
  for (int axis = last - 1; ScattersRows(schedule, last) && axis >= 0; --axis) {
    const Dim merged = shape[axis] * shape[last];
    if (!ScattersRows(schedule, axis) || merged.constant().value_or(INT64_MAX) > kMaxExtent) return;
    if (shape[axis] == 1) continue;
    Decision dense = Decision::Yes();
    for (const View* view : views) {
      if (view->defaults.strides[axis] != view->defaults.strides[last] * shape[last]) return;
      dense.Require({Cat("stride ", axis, " of ", view->label), view->strides[axis],
                     Condition::Relation::kEquals, view->strides[last] * shape[last]});
    }
    if (!dense || (!schedule.allows_guard && !dense.guard().empty())) return;
    AddConditions(schedule.guard, dense.guard());
    for (Shape* each : {&shape, &views[0]->shape, &views[1]->shape, &views[2]->shape}) {
      (*each)[axis] = 1;
      (*each)[last] = merged;
    }
  }
}

int ScheduleScatter(Schedule& schedule, const LaneLimits& limits) {
  if (!schedule.body.stores.empty()) MergeRowAxes(schedule);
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
