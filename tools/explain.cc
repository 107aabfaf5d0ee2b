#include "compiler/advice.h"
#include "frontend/onnx/partition.h"
#include "runtime/artifact.h"
#include "runtime/explanation.h"
#include "tools/debug/diagram.h"
#include "tools/debug/page.h"
#include "tools/job.h"
#include "tools/json.h"

namespace detfuse {
namespace {

// What the plan would do with these inputs, and with outputs in their ports' layouts.
StatusOr<std::vector<Choice>> ChooseVariants(const Flags& flags, const Plan& plan,
                                             const NamedTensors& named) {
  if (named.empty()) return std::vector<Choice>();
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, OrderInputs(plan.model_inputs, named));
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, plan, inputs));
  ASSIGN_OR_RETURN(BoundPlan bound, Bind(plan, call.inputs, call.outputs));
  return bound.choices;
}

// The symbols of these inputs or, with none, of typical ones. A count is at its bound.
StatusOr<Bindings> SizesOf(const Graph& fused, const Plan& plan, const NamedTensors& named) {
  if (named.empty()) return TypicalSizes(fused);
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, OrderInputs(plan.model_inputs, named));
  ASSIGN_OR_RETURN(Bindings given, BindShapes(plan.model_inputs, inputs));
  return TypicalSizes(fused, std::move(given));
}

Json Describe(const Step& step, const Choice* choice) {
  const Variant& first = step.variants[0];
  Json kernel = {{"name", step.name},
                 {"kind", step.kind},
                 {"ops", step.ops},
                 {"lanes", LanesOf(step)},
                 {"epilogue_lanes", step.epilogue_lanes},
                 {"nodes", step.sources},
                 {"launches", first.launches.empty() ? "nothing" : first.description},
                 {"guard", ConditionsWorthShowing(first.guard)}};
  if (!step.shape.empty()) {
    kernel["candidate"] = first.candidate;
    kernel["shape"] = step.shape;
  }
  if (step.variants.size() > 1) kernel["fallback"] = FallbacksOf(step);
  if (choice)
    kernel["runs"] = !choice->variant ? "nothing" : *choice->variant == 0 ? "first" : "fallback";
  return kernel;
}

Status Print(const Flags& flags, const Plan& plan, const NamedTensors& named,
             const PassReport& report = {}) {
  ASSIGN_OR_RETURN(const std::vector<Choice> choices, ChooseVariants(flags, plan, named));
  if (!flags.json) {
    std::cout << Explain(plan, choices);
    return {};
  }
  Json kernels = Json::array(), refusals = Json::array(), passes = Json::array();
  for (size_t i = 0; i < plan.steps.size(); ++i)
    kernels.push_back(Describe(plan.steps[i], choices.empty() ? nullptr : &choices[i]));
  for (const auto& [rule, ops, nodes, reason] : ReasonsOf(plan, choices))
    refusals.push_back({{"rule", rule}, {"ops", ops}, {"nodes", nodes}, {"reason", reason}});
  for (const auto& [name, milliseconds] : report.milliseconds)
    passes.push_back({{"name", name}, {"ms", milliseconds}});
  Json counts = Json::array();
  for (const Count& count : plan.counts)
    counts.push_back({{"symbol", count.symbol}, {"bound", Cat(count.bound)}});
  PrintJson({{"arch", ArchName(plan)},
             {"kernels", kernels},
             {"refusals", refusals},
             {"requirements", ConditionsWorthShowing(plan.requirements)},
             {"counts", counts},
             {"passes", passes}});
  return {};
}

// Each is made only if its flag asks for it.
Status Draw(const Flags& flags, const std::function<std::string()>& page,
            const std::function<Diagram()>& diagram) {
  Files files;
  const auto send = [&](const Path& path, std::string text) {
    if (path.empty()) std::cout << text;
    if (!path.empty()) files.emplace_back(path, std::move(text));
  };
  if (flags.html) send(*flags.html, page());
  if (flags.dot) send(*flags.dot, ToDot(diagram()));
  return WriteFiles(files);
}

void PrintParts(const OnnxPartition& partition) {
  constexpr size_t kShown = 6;
  std::cout << "Left to the host:\n";
  for (const std::string& line : partition.left) std::cout << "  " << line << "\n";
  std::cout << "The parts that would compile:\n";
  for (const OnnxPart& part : partition.parts) {
    std::cout << Cat("  ", CountOperators(part.operators, kShown), "\n    ",
                     FlagsOf({.from = part.from, .to = part.to}), "\n");
  }
}

Json Describe(const OnnxPart& part) {
  return {{"nodes", part.nodes.size()},
          {"operators", part.operators},
          {"from", part.from},
          {"to", part.to}};
}

// The refusal comes first, so the status that this returns has nothing more to say.
Status ExplainRefusal(const Flags& flags, const NamedTensors& named, const Status& refusal) {
  const std::string reason = Cat(refusal.message());
  const StatusOr<OnnxPartition> partition =
      PartitionOnnx(ReadFile(flags.model).value_or(""), flags.model, LoadOptionsOf(flags, named));
  if (!partition.ok() || partition->left.empty()) return refusal;
  Note(reason);
  if (flags.html || flags.dot) {
    RETURN_IF_ERROR(Draw(
        flags, [&] { return PageOfParts(flags.model.filename(), reason, *partition); },
        [&] { return DiagramOfParts(*partition); }));
  } else if (flags.json) {
    PrintJson({{"reason", reason},
               {"parts", ListOf(partition->parts, [](auto& part) { return Describe(part); })},
               {"left", partition->left},
               {"imported", partition->imported}});
  } else if (!partition->parts.empty()) {
    PrintParts(*partition);
  }
  return {refusal.code(), ""};
}

// The plan that the flags would get, or the first.
Status ExplainArtifact(const Flags& flags, const NamedTensors& named) {
  if (flags.html || flags.dot)
    return InvalidArgumentError("a picture needs the model, which an artifact does not hold");
  ASSIGN_OR_RETURN(const std::vector<Plan> plans, ReadArtifact(flags.model));
  if (plans.size() > 1) Note("the artifact has plans for ", ArchNames(plans));
  const Plan* plan = plans.data();
  if (flags.isa && Contains(plans, flags.isa->isa, &Plan::isa)) {
    plan = &*std::ranges::find(plans, flags.isa->isa, &Plan::isa);
  } else if (flags.isa || flags.device == DeviceKind::kCpu) {
    ASSIGN_OR_RETURN(plan, ChooseCpuPlan(plans, flags.isa));
  } else if (!flags.archs.empty()) {
    const int arch = flags.archs[0].number;
    ASSIGN_OR_RETURN(plan, ChoosePlan(plans, arch, Cat("sm_", arch)));
  } else if (flags.device != DeviceKind::kAuto || !PrefersCpu(plans, [](const std::string&) {})) {
    if (const auto gpu = std::ranges::find(plans, false, &Plan::on_cpu); gpu != plans.end())
      plan = &*gpu;
  } else {
    plan = ChooseCpuPlan(plans, nullptr).value_or(plan);
  }
  return Print(flags, *plan, named);
}

}  // namespace

Status ExplainCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const NamedTensors named, ReadInputs(flags));
  if (IsArtifact(flags.model)) return ExplainArtifact(flags, named);
  StatusOr<Graph> model = Load(flags, named);
  if (!model.ok()) return ExplainRefusal(flags, named, model.status());
  ASSIGN_OR_RETURN(const std::vector<Device> devices, DevicesToCompileFor(flags));
  ASSIGN_OR_RETURN(CompileOptions options, OptionsFor(flags, devices[0]));
  options.source_only = true;
  if (flags.tune) Note("explain runs nothing, so it shows the choices of earlier tuning, if any");
  History history;
  if (flags.html || flags.dot) options.observe = std::bind_front(&History::Record, &history);
  ASSIGN_OR_RETURN(const Compiled compiled, CompileFor(flags, *std::move(model), options));
  if (!options.observe) return Print(flags, compiled.plan, named, compiled.passes);
  ASSIGN_OR_RETURN(const std::vector<Choice> choices, ChooseVariants(flags, compiled.plan, named));
  ASSIGN_OR_RETURN(const Bindings sizes, SizesOf(history.last, compiled.plan, named));
  return Draw(
      flags, [&] { return Page(flags.model.filename(), compiled, history, choices, sizes); },
      [&] { return DiagramOfKernels(history.last, compiled.plan); });
}

}  // namespace detfuse
