#include "passes/schedule.h"

#include <algorithm>

#include "ops/ops.h"
#include "passes/family.h"
#include "passes/shape_check.h"

namespace detfuse {
namespace {

void AddGuard(Schedule& schedule, const std::vector<Condition>& conditions) {
  for (const Condition& condition : conditions) {
    const auto same = [&](const Condition& other) {
      return other.value == condition.value && other.relation == condition.relation &&
             other.bound == condition.bound;
    };
    if (std::ranges::none_of(schedule.guard, same)) schedule.guard.push_back(condition);
  }
}

int Adopt(Schedule& schedule, const Lanes& lanes) {
  AddGuard(schedule, lanes.guard);
  if (!lanes.reason.empty() && std::ranges::count(schedule.narrowed, lanes.reason) == 0) {
    schedule.narrowed.push_back(lanes.reason);
  }
  return lanes.count;
}

// A vector must not straddle two of a conv's groups, each of `extent` channels.
int WithinGroup(const Node& conv, int64_t extent, int lanes) {
  while (conv.get<int64_t>("groups") > 1 && extent % lanes != 0) lanes /= 2;
  return lanes;
}

void ChooseAnchorLanes(Schedule& schedule, const LaneLimits& limits) {
  const Node& anchor = *schedule.anchor;
  Access& map = schedule.anchor_loads[anchor.op->data_operand];
  Access& filter = schedule.anchor_loads.back();
  if (IsGemm(schedule.family)) {
    LaneLimits both = limits;
    for (const Access* access : {&map, &filter}) {
      const Lanes lanes = GemmLanes(anchor, access->view, both);
      both.load = Adopt(schedule, {lanes.count, {}, lanes.reason});
    }
    for (Access* access : {&map, &filter})
      access->lanes = Adopt(schedule, GemmLanes(anchor, access->view, both));
  } else if (schedule.family != Family::kConvGeneral &&
             schedule.family != Family::kRoiAlignHandWritten) {
    map.lanes = Adopt(schedule, WidestLanes(map.view, 1, limits.load, limits.allow_guard));
    if (schedule.family == Family::kConvDepthwise) {
      filter.lanes = Adopt(schedule, WidestLanes(filter.view, 0, map.lanes, limits.allow_guard));
    }
  }
  schedule.load_lanes = map.lanes;
}

// The axes along which the kernel's large operands are contiguous, the results' first.
std::vector<int> ContiguousAxes(const Schedule& schedule) {
  std::vector<const View*> views;
  views.reserve(schedule.stores.size() + schedule.loads.size() + 1);
  for (const Access& store : schedule.stores) views.push_back(&store.view);
  for (const Access& load : schedule.loads) {
    const auto spreads = [&](const Shape& shape) {
      return std::ranges::count(shape, 1) - std::ssize(shape);
    };
    if (spreads(load.value->type.shape) == spreads(schedule.shape)) views.push_back(&load.view);
  }
  if (schedule.anchor)
    views.push_back(&schedule.anchor_loads[schedule.anchor->op->data_operand].view);
  std::vector<int> axes;
  for (const View* view : views) {
    for (int axis = 0; axis < std::ssize(view->shape); ++axis) {
      if (view->usual.strides[axis] == 1 && view->shape[axis] != 1) axes.push_back(axis);
    }
  }
  return axes;
}

void ChooseAxes(Schedule& schedule) {
  const std::vector<int> axes = ContiguousAxes(schedule);
  const bool by_channel = IsGemm(schedule.family) || schedule.family == Family::kRoiAlign ||
                          schedule.load_lanes > 1 ||
                          (schedule.shape.size() == 4 && std::ranges::count(axes, 1) > 0);
  schedule.axis = by_channel ? 1 : axes.empty() ? schedule.shape.size() - 1 : axes[0];
  const auto other = std::ranges::find_if(axes, [&](int axis) { return axis != schedule.axis; });
  schedule.second_axis = other == axes.end() ? schedule.axis : *other;
}

// The anchor decides how long a run is.
int EpilogueLimit(const Schedule& schedule) {
  if (schedule.anchor == nullptr) return kMaxLanes;
  // A hand-written kernel has no lanes, and its epilogue is a kernel apart.
  if (schedule.family == Family::kRoiAlignHandWritten)
    return schedule.epilogue.empty() ? 1 : kMaxLanes;
  if (!IsGemm(schedule.family)) return schedule.load_lanes;
  const int64_t filters = *schedule.shape[1].constant() / schedule.anchor->get<int64_t>("groups");
  return WithinGroup(*schedule.anchor, filters, kMaxLanes);
}

}  // namespace

Lanes GemmLanes(const Node& conv, const View& view, const LaneLimits& limits) {
  // Copies to shared memory move at least 4 bytes, even for a single channel.
  View padded = view;
  if (view.shape[1] == 1 && view.dtype != DType::kF32) {
    padded.shape[1] = 2;
    padded.map.strides[1] = padded.usual.strides[1] = 1;
  }
  const int64_t depth = *conv.operands[1]->type.shape[1].constant();
  return WidestLanes(padded, 1, WithinGroup(conv, depth, limits.load), limits.allow_guard);
}

Schedule MakeSchedule(Family family, const std::vector<const Node*>& nodes, const ViewOf& view_of,
                      const LaneLimits& limits) {
  Schedule schedule{family};
  const Shape& shape = nodes[0]->type.shape;
  schedule.shape = shape.empty() ? Shape{1} : shape;
  for (const Node* node : nodes) {
    AddGuard(schedule, CheckShape(shape, *node).guard());
    if (const View* view = view_of(node)) {
      View whole = *view;
      whole.shape = shape;  // As the guard says.
      schedule.stores.push_back({node, 0, Broadcast(whole, schedule.shape, 0)});
    }
    if (node->is(OpKind::kAnchor)) {
      schedule.anchor = node;
      for (const Node* operand : node->operands) {
        schedule.anchor_loads.push_back({operand, 0, *view_of(operand)});
      }
      continue;
    }
    schedule.epilogue.push_back(node);
    for (int i = 0; i < std::ssize(node->operands); ++i) {
      const Node* operand = node->operands[i];
      const int first = FirstAxis(*node, i);
      const auto same = [&](const Access& load) {
        return load.value == operand && load.first_axis == first;
      };
      if (IsLiteral(*operand) || std::ranges::count(nodes, operand) > 0 ||
          std::ranges::any_of(schedule.loads, same)) {
        continue;
      }
      schedule.loads.push_back(
          {operand, first, Broadcast(*view_of(operand), schedule.shape, first)});
    }
  }

  if (schedule.anchor) ChooseAnchorLanes(schedule, limits);
  ChooseAxes(schedule);
  const int limit = std::min(limits.epilogue, EpilogueLimit(schedule));
  for (std::vector<Access>* accesses : {&schedule.loads, &schedule.stores}) {
    for (Access& access : *accesses) {
      access.lanes =
          Adopt(schedule, WidestLanes(access.view, schedule.axis, limit, limits.allow_guard));
      schedule.epilogue_lanes = std::max(schedule.epilogue_lanes, access.lanes);
    }
  }
  return schedule;
}

}  // namespace detfuse
