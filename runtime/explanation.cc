#include "runtime/explanation.h"

#include <span>

namespace detfuse {

std::vector<std::string> ConditionsWorthShowing(const std::vector<Condition>& conditions) {
  constexpr int64_t kFar = 1 << 16;
  std::vector<std::string> texts;
  for (const Condition& condition : conditions) {
    const bool not_negative =
        condition.relation == Condition::Relation::kAtLeast && condition.bound == 0;
    const bool far_limit = condition.relation == Condition::Relation::kAtMost &&
                           condition.bound.constant().value_or(kFar) >= kFar;
    if (!far_limit && !not_negative) texts.push_back(ToString(condition));
  }
  return texts;
}

std::string FallbacksOf(const Step& step) {
  return Join(std::span(step.variants).subspan(1), ", or else ", &Variant::description);
}

int LanesOf(const Step& step) {
  return step.kind == "layout" || step.kind == "pointwise" ? step.epilogue_lanes : step.load_lanes;
}

std::vector<Reason> ReasonsOf(const Plan& plan, const std::vector<Choice>& choices) {
  std::vector<Reason> reasons = plan.refusals;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (!choices[i].reason.empty())
      reasons.push_back({"guard", plan.steps[i].ops, {plan.steps[i].name}, choices[i].reason});
  }
  return reasons;
}

std::string Explain(const Plan& plan, const std::vector<Choice>& choices) {
  std::string text = Cat("Kernels for ", ArchName(plan), ":\n");
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const Variant& first = step.variants[0];
    text +=
        Cat("  ", step.name, ": ", Join(step.ops, ", "), "  (lanes ", LanesOf(step), ", epilogue ",
            step.epilogue_lanes, first.candidate.empty() ? "" : ", ", first.candidate, ")\n");
    if (!step.sources.empty()) text += Cat("    from ", Join(step.sources, ", ", Quoted), "\n");
    if (first.description != step.kind)
      text += Cat("    as ", first.launches.empty() ? "nothing" : first.description, "\n");
    for (const std::string& guard : ConditionsWorthShowing(first.guard))
      text += Cat("    if ", guard, "\n");
    if (step.variants.size() > 1) text += Cat("    else ", FallbacksOf(step), "\n");
    if (!choices.empty() && choices[i].variant != 0)
      text += Cat("    these inputs ", choices[i].variant ? "take the fallback" : "leave it empty",
                  "\n");
  }
  const char* heading = "Refusals:\n";
  for (const Reason& reason : ReasonsOf(plan, choices)) {
    text += Cat(std::exchange(heading, ""), "  ", reason.rule, ": ", Join(reason.nodes, ", "),
                "\n    ", reason.reason, "\n");
  }
  heading = "Counts, which only the data can tell:\n";
  for (const Step& step : plan.steps) {
    if (step.count < 0) continue;
    const auto& [symbol, bound, requirements] = plan.counts[step.count];
    text += Cat(std::exchange(heading, ""), "  ", symbol, ": from ", step.name, ", at most ", bound,
                "\n");
    for (const std::string& requirement : ConditionsWorthShowing(requirements))
      text += Cat("    the run fails unless ", requirement, "\n");
  }
  heading = "Each call must show that:\n";
  for (const std::string& requirement : ConditionsWorthShowing(plan.requirements))
    text += Cat(std::exchange(heading, ""), "  ", requirement, "\n");
  return text;
}

}  // namespace detfuse
