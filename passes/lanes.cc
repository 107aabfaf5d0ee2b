#include "passes/analysis/family.h"
#include "passes/analysis/schedule.h"
#include "passes/analysis/sections.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

// A group may have been written by hand, or fused for another architecture.
Status CheckGroup(const Nodes& nodes, const ViewOf& view_of, PassContext& context) {
  const GroupParts parts(nodes);
  const Node& lead = parts.lead();
  Group& group = *lead.group;
  if (const Decision runs = CanRun(group.family, lead, context.options); !runs) {
    context.refusals.emplace_back(Cat(group.family), Nodes{&lead}, runs.reason());
    group = {lead.is(OpKind::kAnchor) ? ChooseFamily(lead, context) : Family::kPointwise};
  }
  const Decision fits = CheckParts(parts, group.family, view_of);
  return fits ? Status() : Invalid("the group of ", lead, " cannot be one kernel: ", fits.reason());
}

// A group may have had its lanes chosen for another kind of target. A CPU's whole register is
// written as the widest of any CPU, which no GPU can mistake for its own.
Status Settle(int& stated, int widest, const Node& first, std::string_view what, bool on_cpu) {
  if (on_cpu && widest > 1) widest = kMaxCpuLanes;
  if (stated == 0 || stated > (on_cpu ? 1 : kMaxLanes)) stated = widest;
  if (stated <= widest) return {};
  return Invalid("the group of ", first, " has ", stated, " ", what,
                 " lanes, but its operands allow ", widest);
}

}  // namespace

Status ChooseLanes(Graph& graph, PassContext& context) {
  ASSIGN_OR_RETURN(const Storage storage, AssignStorage(graph));
  const ViewOf view_of = [&](const Node* node) {
    const auto found = storage.views.find(node);
    return found == storage.views.end() ? nullptr : &found->second;
  };
  for (const Nodes& nodes : graph.Groups()) {
    RETURN_IF_ERROR(CheckGroup(nodes, view_of, context));
    Group& group = *nodes[0]->group;
    const Node& lead = GroupParts(nodes).lead();
    LaneLimits limits;
    // A tiled conv has no scalar loads.
    if (!context.choices.Allows("lanes", lead)) limits = {IsGemm(group.family) ? kMaxLanes : 1, 1};
    const std::optional<Cpu>& cpu = context.options.cpu;
    limits.cpu_lanes = cpu ? cpu->lanes : 0;
    Schedule schedule = MakeSchedule(group.family, nodes, view_of, limits);
    if (!schedule.narrowed.empty()) {
      context.refusals.emplace_back("lanes", nodes, Join(schedule.narrowed, "; "));
    }
    if (!cpu && group.family == Family::kRoiAlign && NeedsChannelVectors(group.family, lead) &&
        group.load_lanes == 0 && schedule.load_lanes == 1) {
      context.refusals.emplace_back(Cat(group.family), Nodes{&lead},
                                    "the map's channels cannot be read as vectors");
      group.family = Family::kRoiAlignHandWritten;
      schedule = MakeSchedule(group.family, nodes, view_of, limits);
    }
    RETURN_IF_ERROR(Settle(group.load_lanes, schedule.load_lanes, lead, "load", cpu.has_value()));
    RETURN_IF_ERROR(
        Settle(group.epilogue_lanes, schedule.epilogue_lanes, lead, "epilogue", cpu.has_value()));
  }
  return {};
}

}  // namespace detfuse
