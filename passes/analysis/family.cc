#include "passes/analysis/family.h"

#include <ranges>

#include "passes/analysis/sections.h"

namespace detfuse {
namespace {

bool Applies(const Family& family, const Nodes& nodes, const PassContext& context) {
  return (family.fallback.empty() || context.options.fuse) && family.computes(nodes);
}

Decision CanRun(const Family& family, const Node& lead, const PassContext& context) {
  if ((!family.fallback.empty() || family.has(kInexact)) && context.choices.Excludes(lead))
    return Decision::No("it is excluded");
  if (family.has(kInexact) && context.quantises)
    return Decision::No("its rounding would break the ties of the model's quantisers");
  return family.accepts(lead);
}

Decision MayRun(const Family& family, const Node& lead, const PassContext& context) {
  Decision runs = CanRun(family, lead, context);
  if (runs && family.has(kOptional) && !context.choices.Allows(family.name, lead))
    return Decision::No("it is disabled");
  return runs;
}

}  // namespace

StatusOr<const Family*> ResolveFamily(const std::shared_ptr<Stage>& stage, const Nodes& nodes,
                                      PassContext& context) {
  const Family* stated = context.target.Find(stage->family);
  if (!context.resolved.insert(stage).second) return stated;
  const Node& lead = *nodes[0];
  std::string last_reason;
  const auto takes = [&](std::string_view family, const Decision& decision) {
    if (!decision && std::exchange(last_reason, decision.reason()) != decision.reason())
      context.refusals.emplace_back(Cat(family), Nodes{&lead}, decision.reason());
    return static_cast<bool>(decision);
  };
  if (!stage->family.empty() &&
      takes(stage->family, !stated ? Decision::No("it is not a kernel for ", context.target.name)
                           : Applies(*stated, nodes, context)
                               ? MayRun(*stated, lead, context)
                               : Decision::No("it does not compute this ", lead.op->name))) {
    return stated;
  }
  const auto chosen = std::ranges::find_if(context.target.families, [&](const Family& family) {
    return &family != stated && Applies(family, nodes, context) &&
           takes(family.name, MayRun(family, lead, context));
  });
  if (chosen == context.target.families.end())
    return InvalidArgumentError(lead, " has no kernel for ", context.target.name);
  *stage = {.family = Cat(chosen->name), .chained = stage->chained};
  return &*chosen;
}

Status ResolveFamilies(const Graph& graph, PassContext& context) {
  for (const Nodes& nodes : graph.Stages()) {
    const Node& lead = Sections(nodes).lead();
    const Nodes work = lead.is(OpKind::kAnchor) ? Nodes{&lead} : nodes;
    RETURN_IF_ERROR(ResolveFamily(lead.stage, work, context).status());
  }
  return {};
}

bool CouldChoose(const PassContext& context, const Node& anchor,
                 const std::function<bool(const Family&)>& wanted) {
  // The slower families have the quicker checks.
  return std::ranges::any_of(std::views::reverse(context.target.families), [&](const Family& row) {
    return Applies(row, {&anchor}, context) && wanted(row) && CanRun(row, anchor, context) &&
           !context.choices.Disables(row.name, anchor);
  });
}

}  // namespace detfuse
