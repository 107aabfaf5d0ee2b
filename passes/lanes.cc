#include "passes/family.h"
#include "passes/passes.h"
#include "passes/schedule.h"
#include "passes/shape_check.h"

namespace detfuse {
namespace {

// A group may have been written by hand, or fused for another architecture.
Status CheckGroup(const std::vector<const Node*>& nodes, PassContext& context) {
  const Node& first = *nodes[0];
  for (const Node* node : nodes) {
    const Decision shape = CheckShape(first.type.shape, *node);
    if (!shape) return Invalid("the group of ", first, " cannot be one kernel: ", shape.reason());
  }
  Group& group = *first.group;
  if (const Decision runs = CanRun(group.family, first, context.options.arch); !runs) {
    context.refusals.emplace_back(Cat(group.family), std::vector{&first}, runs.reason());
    group = {first.is(OpKind::kAnchor) ? ChooseFamily(first, context.options) : Family::kPointwise};
  }
  return {};
}

Status Settle(int& stated, int widest, const Node& first, std::string_view what) {
  if (stated == 0) stated = widest;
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
  for (const std::vector<const Node*>& nodes : graph.Groups()) {
    RETURN_IF_ERROR(CheckGroup(nodes, context));
    Group& group = *nodes[0]->group;
    Schedule schedule = MakeSchedule(group.family, nodes, view_of, {});
    if (!schedule.narrowed.empty()) {
      context.refusals.emplace_back("lanes", nodes, Join(schedule.narrowed, "; "));
    }
    if (group.family == Family::kRoiAlign && group.load_lanes == 0 && schedule.load_lanes == 1) {
      context.refusals.emplace_back(Cat(group.family), std::vector{nodes[0]},
                                    "the map's channels cannot be read as vectors");
      group.family = Family::kRoiAlignHandWritten;
      schedule = MakeSchedule(group.family, nodes, view_of, {});
    }
    RETURN_IF_ERROR(Settle(group.load_lanes, schedule.load_lanes, *nodes[0], "load"));
    RETURN_IF_ERROR(Settle(group.epilogue_lanes, schedule.epilogue_lanes, *nodes[0], "epilogue"));
  }
  return {};
}

}  // namespace detfuse
