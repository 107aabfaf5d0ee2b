#include <algorithm>
#include <span>

#include "api/model.h"
#include "runtime/bind.h"
#include "tools/job.h"
#include "tools/json.h"
#include "tools/parts.h"

namespace detfuse {
namespace {

// What the plan would do with these inputs, and with outputs in their ports' layouts.
StatusOr<std::vector<Choice>> ChooseVariants(const Flags& flags, const Graph& model,
                                             const Plan& plan, const NamedTensors& named) {
  ASSIGN_OR_RETURN(std::vector<Tensor> inputs, OrderInputs(plan.inputs, named));
  RETURN_IF_ERROR(BindShapes(model.InputPorts(), inputs).status());
  ASSIGN_OR_RETURN(inputs, ToPlanInputs(flags, plan, inputs));
  ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, AllocateOutputs(plan, inputs));
  ASSIGN_OR_RETURN(BoundPlan bound, Bind(plan, inputs, outputs));
  return bound.choices;
}

std::vector<std::string> Texts(const std::vector<Condition>& conditions) {
  std::vector<std::string> texts;
  for (const Condition& condition : conditions) {
    // Size limits would drown out the rest.
    const bool limit = condition.relation == Condition::Relation::kAtMost;
    if (!limit) texts.push_back(ToString(condition));
  }
  return texts;
}

Json Describe(const Step& step, const Choice* choice) {
  Json kernel = {
      {"name", step.name},
      {"kind", step.kind},
      {"ops", step.ops},
      {"lanes",
       step.kind == "layout" || step.kind == "pointwise" ? step.epilogue_lanes : step.load_lanes},
      {"epilogue_lanes", step.epilogue_lanes},
      {"nodes", step.sources},
      {"launches", step.variants[0].launches.empty() ? "nothing" : step.variants[0].description},
      {"guard", Texts(step.variants[0].guard)}};
  if (!step.shape.empty()) {
    kernel["candidate"] = step.variants[0].candidate;
    kernel["shape"] = step.shape;
  }
  if (step.variants.size() > 1) {
    kernel["fallback"] = Join(std::span(step.variants).subspan(1), ", or else ",
                              [](const Variant& variant) { return variant.description; });
  }
  if (choice)
    kernel["runs"] = !choice->variant ? "nothing" : *choice->variant == 0 ? "first" : "fallback";
  return kernel;
}

std::string List(const Json& strings) {
  return Join(strings.get<std::vector<std::string>>(), ", ");
}

void PrintText(const Json& report) {
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  std::cout << "Kernels for " << text(report["arch"]) << ":\n";
  for (const Json& kernel : report["kernels"]) {
    std::cout << "  " << text(kernel["name"]) << ": " << List(kernel["ops"]) << "  (lanes "
              << kernel["lanes"] << ", epilogue " << kernel["epilogue_lanes"]
              << (kernel.contains("candidate") ? ", " + text(kernel["candidate"]) : "") << ")\n";
    if (!kernel["nodes"].empty()) {
      std::cout << "    from "
                << Join(kernel["nodes"].get<std::vector<std::string>>(), ", ", Quoted) << "\n";
    }
    if (kernel["launches"] != kernel["kind"])
      std::cout << "    as " << text(kernel["launches"]) << "\n";
    for (const Json& guard : kernel["guard"]) std::cout << "    if " << text(guard) << "\n";
    if (kernel.contains("fallback")) std::cout << "    else " << text(kernel["fallback"]) << "\n";
    if (const std::string runs = kernel.value("runs", "first"); runs != "first") {
      std::cout << "    these inputs "
                << (runs == "nothing" ? "leave it empty" : "take the fallback") << "\n";
    }
  }
  if (!report["refusals"].empty()) std::cout << "Refusals:\n";
  for (const Json& refusal : report["refusals"]) {
    std::cout << "  " << text(refusal["rule"]) << ": " << List(refusal["nodes"]) << "\n    "
              << text(refusal["reason"]) << "\n";
  }
  if (!report["requirements"].empty()) std::cout << "Each call must show that:\n";
  for (const Json& requirement : report["requirements"])
    std::cout << "  " << text(requirement) << "\n";
}

}  // namespace

Status ExplainCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const NamedTensors named, ReadInputs(flags));
  std::vector<Refusal> all_refusals;
  const StatusOr<Graph> loaded = Load(flags, named, &all_refusals);
  if (!loaded.ok()) {
    const StatusOr<std::vector<Part>> parts =
        FindModelParts(flags.model, LoadOptionsOf(flags, named));
    if (parts.ok() && !parts->empty()) PrintParts(*parts, flags.json);
    return loaded.status();
  }
  const Graph& model = *loaded;
  ASSIGN_OR_RETURN(const std::vector<CompileOptions> targets, ChooseTargets(flags));
  CompileOptions options = targets[0];
  options.source_only = true;
  if (flags.tune) Note("explain runs nothing, so it shows the winners of earlier tuning, if any");
  ASSIGN_OR_RETURN(const Compiled compiled, CompileFor(model.Clone(), options));
  const Plan& plan = compiled.plan;
  std::vector<Choice> choices;
  if (!flags.inputs.empty()) {
    ASSIGN_OR_RETURN(choices, ChooseVariants(flags, model, plan, named));
  }

  Json kernels = Json::array(), refusals = Json::array(), passes = Json::array();
  const auto refuse = [&](std::string_view rule, const Json& ops, const Json& nodes,
                          const std::string& reason) {
    refusals.push_back({{"rule", rule}, {"ops", ops}, {"nodes", nodes}, {"reason", reason}});
  };
  std::ranges::copy(compiled.passes.refusals, std::back_inserter(all_refusals));
  for (const Refusal& refusal : all_refusals)
    refuse(refusal.rule, refusal.ops, refusal.nodes, refusal.reason);
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const Json name = Json::array({step.name});
    kernels.push_back(Describe(step, choices.empty() ? nullptr : &choices[i]));
    if (!choices.empty() && !choices[i].reason.empty())
      refuse("guard", step.ops, name, choices[i].reason);
    if (step.ops[0] == "roi_align" && (!options.fuse || !compiled.nvrtc.ok())) {
      refuse("roi_align", step.ops, name,
             options.fuse ? Cat(compiled.nvrtc.message()) : "fusion is off");
    }
  }
  for (const auto& [name, milliseconds] : compiled.passes.milliseconds)
    passes.push_back({{"name", name}, {"ms", milliseconds}});
  const Json report = {{"arch", TargetName(options)},
                       {"kernels", kernels},
                       {"refusals", refusals},
                       {"requirements", Texts(plan.requirements)},
                       {"passes", passes}};
  flags.json ? PrintJson(report) : PrintText(report);
  return {};
}

}  // namespace detfuse
