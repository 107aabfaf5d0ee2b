#include "passes/analysis/schedule.h"

#include <algorithm>
#include <span>

#include "ops/ops.h"
#include "ops/reductions.h"
#include "ops/samplers.h"
#include "passes/analysis/family.h"
#include "passes/analysis/sections.h"
#include "passes/analysis/shape_check.h"

namespace detfuse {
namespace {

int Adopt(Schedule& schedule, const Lanes& lanes) {
  AddConditions(schedule.guard, lanes.guard);
  if (!lanes.reason.empty() && std::ranges::count(schedule.narrowed, lanes.reason) == 0) {
    schedule.narrowed.push_back(lanes.reason);
  }
  return lanes.count;
}

// A vector must not straddle two groups of channels.
int WithinGroup(const Dim& channels, int64_t groups, int lanes) {
  while (groups > 1 && !(channels / groups).IsKnownMultipleOf(lanes)) lanes /= 2;
  return lanes;
}

bool IsContiguous(const View& view, int axis) {
  return view.usual.strides[axis] == 1 && view.shape[axis] != 1;
}

// Returns the most lanes that it has.
int ChooseAccessLanes(Schedule& schedule, Access& access, int axis, int limit,
                      const LaneLimits& limits) {
  const View& view = access.view;
  access.lanes = Adopt(schedule, WidestLanes(view, axis, limit, limits));
  // The CPU transposes blocks, rather than gather from each.
  if (limits.cpu_lanes > 0 && access.lanes == 1 && !access.sampler && IsFloat(view.dtype) &&
      schedule.second_axis != axis && view.map.strides[axis] != 0) {
    access.second_lanes = Adopt(schedule, WidestLanes(view, schedule.second_axis, limit, limits));
  }
  return std::max(access.lanes, access.second_lanes);
}

// A reduction reads much more than it writes, so it runs along its operand's memory.
void ChooseReductionLanes(Schedule& schedule, const LaneLimits& limits) {
  Access& map = schedule.anchor_loads[0];
  int& axis = schedule.axis = map.view.shape.size() - 1;
  for (int i = axis; i >= 0; --i) {
    if (IsContiguous(map.view, i)) axis = i;
  }
  schedule.second_axis = axis;
  const bool grouped = limits.cpu_lanes == 0 && axis == 1 && schedule.anchor->is(op::kGroupNorm) &&
                       RowExtents(*schedule.anchor)[1] != 1;
  const int limit = WithinGroup(map.view.shape[axis],
                                grouped ? schedule.anchor->get(attr::kGroups) : 1, limits.load);
  map.lanes = Adopt(schedule, WidestLanes(map.view, axis, limit, limits));
}

void ChooseAnchorLanes(Schedule& schedule, const LaneLimits& limits) {
  const Node& anchor = *schedule.anchor;
  const Family family = schedule.family;
  const auto maps =
      std::span(schedule.anchor_loads).subspan(anchor.op->data_operand, anchor.count_maps());
  if (limits.cpu_lanes > 0 && !anchor.has(kReduces)) {
    schedule.axis = 1;
    schedule.second_axis = 3;
    if (family == Family::kConvGeneral || family == Family::kRoiAlignHandWritten) return;
    for (Access& map : maps.first(anchor.has(kConvolves) ? 1 : maps.size())) {
      schedule.load_lanes =
          std::max(schedule.load_lanes, ChooseAccessLanes(schedule, map, 1, limits.load, limits));
    }
    if (family == Family::kConvDepthwise)
      maps[1].lanes = Adopt(schedule, WidestLanes(maps[1].view, 0, limits.load, limits));
    return;
  }
  if (NeedsChannelVectors(family, anchor)) {  // One width for all.
    LaneLimits all = limits;
    const auto widest = [&](const View& view) {
      return IsGemm(family) ? GemmLanes(anchor, view, all) : WidestLanes(view, 1, all.load, all);
    };
    for (const Access& access : maps) {
      const Lanes lanes = widest(access.view);
      all.load = Adopt(schedule, {lanes.count, {}, lanes.reason});
    }
    for (Access& access : maps) access.lanes = Adopt(schedule, widest(access.view));
  } else if (anchor.has(kReduces)) {
    ChooseReductionLanes(schedule, limits);
  } else if (family != Family::kConvGeneral && !anchor.is(op::kRoiAlign)) {
    maps[0].lanes = Adopt(schedule, WidestLanes(maps[0].view, 1, limits.load, limits));
    if (family == Family::kConvDepthwise) {
      maps[1].lanes = Adopt(schedule, WidestLanes(maps[1].view, 0, maps[0].lanes, limits));
    }
  }
  schedule.load_lanes = maps[0].lanes;
}

// The axes along which the kernel's large operands are contiguous, the results' first.
std::vector<int> ContiguousAxes(const Schedule& schedule) {
  std::vector<int> axes;
  const auto add = [&](const View& view) {
    for (int axis = 0; axis < std::ssize(view.shape); ++axis) {
      if (IsContiguous(view, axis)) axes.push_back(axis);
    }
  };
  for (const Access& store : schedule.body.stores) add(store.view);
  for (const Access& load : schedule.body.loads) {
    bool repeats = false;
    for (size_t axis = 0; axis < load.view.shape.size(); ++axis)
      repeats |= load.view.usual.strides[axis] == 0 && load.view.shape[axis] != 1;
    if (!repeats) add(load.view);
  }
  if (schedule.anchor) add(schedule.map().view);
  return axes;
}

void ChooseAxes(Schedule& schedule) {
  const std::vector<int> axes = ContiguousAxes(schedule);
  const int rank = schedule.shape().size();
  const bool by_channel = IsGemm(schedule.family) || schedule.family == Family::kRoiAlign ||
                          schedule.load_lanes > 1 || (rank == 4 && std::ranges::count(axes, 1) > 0);
  schedule.axis = by_channel ? 1 : axes.empty() ? rank - 1 : axes[0];
  const auto other = std::ranges::find_if(axes, [&](int axis) { return axis != schedule.axis; });
  schedule.second_axis = other == axes.end() ? schedule.axis : *other;
}

// The anchor decides how long a run is.
int EpilogueLimit(const Schedule& schedule, bool on_cpu) {
  if (schedule.anchor == nullptr) return kMaxLanes;
  // A hand-written kernel has no lanes, and its epilogue is a kernel apart.
  if (schedule.family == Family::kRoiAlignHandWritten)
    return schedule.body.nodes.size() == 1 ? 1 : kMaxLanes;
  if (on_cpu) return schedule.family == Family::kConvGeneral ? 1 : kMaxLanes;
  if (!IsGemm(schedule.family)) return schedule.load_lanes;
  const int64_t groups = schedule.anchor->get(attr::kGroups);
  return WithinGroup(schedule.shape()[1], groups, kMaxLanes);
}

// `given` says that the first node's value comes from the anchor.
Stage MakeStage(Schedule& schedule, const Nodes& nodes, bool given, const ViewOf& view_of) {
  if (nodes.empty()) return {};
  const Shape& shape = nodes[0]->type.shape;
  Stage stage{nodes, shape.empty() ? Shape{1} : shape};
  for (const Node* node : nodes) {
    AddConditions(schedule.guard, CheckShape(shape, *node).guard());
    if (const View* view = view_of(node)) {
      View whole = *view;
      whole.shape = shape;  // As the guard says.
      stage.stores.push_back({node, 0, Broadcast(whole, stage.shape, 0)});
    }
    for (int i = 0; i < std::ssize(node->operands) && !(given && node == nodes[0]); ++i) {
      const Node* operand = node->operands[i];
      if (node->is(OpKind::kSampler)) {
        stage.loads.push_back({operand, 0, *view_of(operand), 1, node});
        continue;
      }
      const int first = FirstAxis(*node, i);
      const auto same = [&](const Access& load) {
        return load.value == operand && load.first_axis == first && load.sampler == nullptr;
      };
      if (IsLiteral(*operand) || std::ranges::count(nodes, operand) > 0 ||
          std::ranges::any_of(stage.loads, same))
        continue;
      stage.loads.push_back({operand, first, Broadcast(*view_of(operand), stage.shape, first)});
    }
  }
  return stage;
}

// Returns the widest.
int ChooseStageLanes(Schedule& schedule, Stage& stage, int limit, const LaneLimits& limits) {
  int widest = 1;
  for (std::vector<Access>* accesses : {&stage.loads, &stage.stores}) {
    for (Access& access : *accesses) {
      if (access.sampler &&
          SampledAxes(*access.sampler)[schedule.axis].rule != sampling::Rule::kKeep)
        continue;
      widest = std::max(widest, ChooseAccessLanes(schedule, access, schedule.axis, limit, limits));
    }
  }
  return widest;
}

}  // namespace

const Access* Stage::LoadOf(const Node& node, int operand) const {
  const auto load = std::ranges::find_if(loads, [&](const Access& access) {
    if (access.sampler || node.is(OpKind::kSampler)) return access.sampler == &node;
    return access.value == node.operands[operand] && access.first_axis == FirstAxis(node, operand);
  });
  return load == loads.end() ? nullptr : &*load;
}

Lanes GemmLanes(const Node& conv, const View& view, const LaneLimits& limits) {
  // Copies to shared memory move at least 4 bytes, even for a single channel.
  View padded = view;
  if (view.shape[1] == 1 && view.dtype != DType::kF32) {
    padded.shape[1] = 2;
    padded.map.strides[1] = padded.usual.strides[1] = 1;
  }
  const Dim channels = conv.operands[1]->type.shape[1] * conv.get(attr::kGroups);
  int limit = WithinGroup(channels, conv.get(attr::kGroups), limits.load);
  if (conv.is(op::kDeformConv)) limit = WithinGroup(channels, conv.get(attr::kOffsetGroups), limit);
  return WidestLanes(padded, 1, limit, limits);
}

Schedule MakeSchedule(Family family, const Nodes& nodes, const ViewOf& view_of,
                      const LaneLimits& limits) {
  const GroupParts parts(nodes);
  Schedule schedule{family, parts.lead().is(OpKind::kAnchor) ? &parts.lead() : nullptr};
  schedule.allows_guard = limits.allow_guard;
  schedule.prologue = MakeStage(schedule, parts.prologue, false, view_of);
  schedule.body = MakeStage(schedule, parts.body, schedule.anchor != nullptr, view_of);
  for (const Nodes& branch : parts.branches)
    schedule.branches.push_back(MakeStage(schedule, branch, true, view_of));

  if (schedule.anchor) {
    for (const Node* operand : schedule.anchor->operands) {
      Type type = operand->type;
      if (IsGemm(family) || PacksFilter(family)) type.layout = Layout::kChannelsLast;
      const View* view = view_of(operand);
      schedule.anchor_loads.push_back(
          {operand, 0, view ? *view : Storage().AddBuffer(type, Cat(*operand))});
    }
    ChooseAnchorLanes(schedule, limits);
  }
  const bool on_cpu = limits.cpu_lanes > 0;
  if (!schedule.anchor || (!on_cpu && !parts.lead().has(kReduces))) ChooseAxes(schedule);
  ChooseStageLanes(schedule, schedule.prologue, schedule.load_lanes, limits);
  const int limit = std::min(limits.epilogue, EpilogueLimit(schedule, on_cpu));
  schedule.epilogue_lanes = ChooseStageLanes(schedule, schedule.body, limit, limits);
  for (Stage& branch : schedule.branches) {
    schedule.epilogue_lanes =
        std::max(schedule.epilogue_lanes, ChooseStageLanes(schedule, branch, limit, limits));
  }
  return schedule;
}

}  // namespace detfuse
