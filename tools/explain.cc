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

Status Print(const Flags& flags, const Plan& plan, const std::string& arch,
             const NamedTensors& named, const PassReport& report = {}) {
  ASSIGN_OR_RETURN(const std::vector<Choice> choices, ChooseVariants(flags, plan, named));
  if (!flags.json) {
    std::cout << Explain(plan, arch, choices);
    return {};
  }
  Json kernels = Json::array(), refusals = Json::array(), passes = Json::array();
  for (size_t i = 0; i < plan.steps.size(); ++i)
    kernels.push_back(Describe(plan.steps[i], choices.empty() ? nullptr : &choices[i]));
  for (const auto& [rule, ops, nodes, reason] : ReasonsOf(plan, choices))
    refusals.push_back({{"rule", rule}, {"ops", ops}, {"nodes", nodes}, {"reason", reason}});
  for (const auto& [name, milliseconds] : report.milliseconds)
    passes.push_back({{"name", name}, {"ms", milliseconds}});
  PrintJson({{"arch", arch},
             {"kernels", kernels},
             {"refusals", refusals},
             {"requirements", ConditionsWorthShowing(plan.requirements)},
             {"passes", passes}});
  return {};
}

Status Draw(const Flags& flags, const Compiled& compiled, const std::string& arch,
            const History& history, const NamedTensors& named) {
  ASSIGN_OR_RETURN(const std::vector<Choice> choices, ChooseVariants(flags, compiled.plan, named));
  Files files;
  const auto send = [&](const Path& path, std::string text) {
    if (path.empty()) std::cout << text;
    if (!path.empty()) files.emplace_back(path, std::move(text));
  };
  if (flags.html) send(*flags.html, Page(flags.model.filename(), arch, compiled, history, choices));
  if (flags.dot) send(*flags.dot, ToDot(DiagramOfKernels(history.last, compiled.plan)));
  return WriteFiles(files);
}

void PrintPart(const OnnxPart& part) {
  constexpr size_t kShown = 6;
  std::vector<std::pair<std::string, int>> counts(part.operators.begin(), part.operators.end());
  std::ranges::stable_sort(counts, std::greater(), &std::pair<std::string, int>::second);
  counts.resize(std::min(counts.size(), kShown));
  std::vector<std::string> flags = ListOf(part.from, [](auto& name) { return "--from=" + name; });
  for (const std::string& name : part.to) flags.push_back("--to=" + name);
  std::cout << Cat(
      "  ", part.nodes.size(), part.nodes.size() == 1 ? " node: " : " nodes: ",
      Join(counts, ", ", [](const auto& count) { return Cat(count.second, " ", count.first); }),
      part.operators.size() > kShown ? ", ..." : "", "\n    ", ShellCommand(flags), "\n");
}

// For a model that cannot be imported whole. It prints nothing unless some part would compile.
void PrintParts(const Path& model, const LoadOptions& options, bool json) {
  const StatusOr<OnnxPartition> partition =
      PartitionOnnx(ReadFile(model).value_or(""), model, options);
  if (!partition.ok() || partition->parts.empty()) return;
  if (!json) {
    std::cout << "The parts that would compile:\n";
    std::ranges::for_each(partition->parts, PrintPart);
    std::cout << "Left to the host:\n";
    for (const std::string& line : partition->left) std::cout << "  " << line << "\n";
    return;
  }
  Json list = Json::array();
  for (const OnnxPart& part : partition->parts) {
    list.push_back({{"nodes", part.nodes.size()},
                    {"operators", part.operators},
                    {"from", part.from},
                    {"to", part.to}});
  }
  PrintJson({{"parts", list}, {"left", partition->left}, {"imported", partition->imported}});
}

// The plan that `--arch` would get, or the first.
Status ExplainArtifact(const Flags& flags, const NamedTensors& named) {
  if (flags.html || flags.dot)
    return InvalidArgumentError("a picture needs the model, which an artifact does not hold");
  ASSIGN_OR_RETURN(const std::vector<Plan> plans, ReadArtifact(flags));
  if (plans.size() > 1) Note("the artifact has plans for ", ArchNames(plans));
  const Plan* plan = plans.data();
  if (!flags.archs.empty()) {
    const int arch = flags.archs[0].number;
    ASSIGN_OR_RETURN(plan, ChoosePlan(plans, arch, Cat("sm_", arch)));
  }
  return Print(flags, *plan, ArchName(*plan), named);
}

}  // namespace

Status ExplainCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const NamedTensors named, ReadInputs(flags));
  if (IsArtifact(flags.model)) return ExplainArtifact(flags, named);
  StatusOr<Graph> model = Load(flags, named);
  if (!model.ok()) {
    PrintParts(flags.model, LoadOptionsOf(flags, named), flags.json);
    return model.status();
  }
  ASSIGN_OR_RETURN(const std::vector<Device> devices, DevicesToCompileFor(flags));
  ASSIGN_OR_RETURN(CompileOptions options, OptionsFor(flags, devices[0]));
  options.source_only = true;
  if (flags.tune) Note("explain runs nothing, so it shows the choices of earlier tuning, if any");
  History history;
  if (flags.html || flags.dot) options.observe = std::bind_front(&History::Record, &history);
  ASSIGN_OR_RETURN(const Compiled compiled, CompileFor(flags, *std::move(model), options));
  const std::string arch = options.cpu ? ArchName(options) : ArchName(compiled.plan);
  if (options.observe) return Draw(flags, compiled, arch, history, named);
  return Print(flags, compiled.plan, arch, named, compiled.passes);
}

}  // namespace detfuse
