#include "compiler/compile.h"

#include "base/names.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "codegen/cuda/backend.h"
#include "codegen/cuda/nvrtc.h"
#include "codegen/lower.h"
#include "codegen/prebuilt.h"
#include "compiler/dump.h"

namespace detfuse {
namespace {

// Leaves a cancelled compilation, through hooks that return no status. `Compile` catches it.
struct Unwind {};

void StopIf(const Cancelled& cancelled) {
  if (cancelled()) throw Unwind();
}

// Makes a hook, which may be null, first stop a cancelled compilation.
template <class Result, class... Arguments>
void Interpose(const Cancelled& cancelled, std::function<Result(Arguments...)>& hook) {
  hook = [cancelled, hook](Arguments... arguments) {
    StopIf(cancelled);
    return hook ? hook(arguments...) : Result();
  };
}

StatusOr<PassReport> RunAndDump(Graph& graph, std::vector<std::string> passes,
                                const CompileOptions& options, Dump& dump) {
  const auto observe = [&](const std::string& pass, const Graph& after) {
    dump.AddGraph(pass, after);
    if (options.observe) options.observe(pass, after);
  };
  observe("input", graph);
  dump.AddReplay(graph, options, passes);
  RETURN_IF_ERROR(dump.Write());  // Now, in case the process dies.
  RETURN_IF_ERROR(CheckNames(graph, options));
  if (passes.empty()) passes = DefaultPipeline(graph, options);
  ASSIGN_OR_RETURN(PassReport report,
                   RunPasses(graph, passes, options, TargetFor(options, graph), observe));
  dump.AddTimings(report);
  return report;
}

// A GPU that is newer than every NVRTC gets the portable code for the newest that one knows.
void ResolveArch(CompileOptions& options, Compiled& result) {
  if (options.cpu || options.driver_version == 0) return;
  const int nearest = Nvrtc::NearestTarget(options.arch, options.driver_version);
  if (nearest == options.arch) return;
  result.remarks.push_back(Cat("no NVRTC here knows sm_", options.arch,
                               ", so the kernels are built for sm_", nearest,
                               "; a newer NVRTC would suit this GPU better"));
  options.arch = nearest;
  options.portable = true;
}

// Prebuilt kernels that are newer than the compiler might not load where its own do.
void ResolvePrebuilt(const Toolchain& toolchain, Plan& plan) {
  const bool rebuild = toolchain.compiler.ok() && toolchain.compiler_version < PrebuiltVersion();
  plan.compiler_version = toolchain.compiler.ok() ? toolchain.compiler_version : PrebuiltVersion();
  for (Module& module : plan.modules) {
    if (rebuild) module.binary.clear();
  }
}

bool UsesVnni(const Plan& plan, const Cpu& cpu) {
  return cpu.has_vnni() && std::ranges::any_of(plan.modules, [&](const Module& module) {
           return module.source.find(cpu.extension) != std::string::npos;
         });
}

Status Pipeline(Graph graph, CompileOptions options, Dump& dump, Compiled& result) {
  ResolveArch(options, result);
  options.threads = ThreadsFor(options.threads);
  ASSIGN_OR_RETURN(Toolchain toolchain,
                   options.cpu
                       ? cpu::MakeToolchain(*options.cpu, options.assembly || dump.wanted())
                       : CudaToolchain(options.arch, options.hopper(), options.driver_version));
  Interpose(options.cancelled, options.observe);
  Interpose(options.cancelled, options.on_rewrite);
  // Without NVRTC nothing can fuse, but the prebuilt kernels still run RoIAlign and pointwise ops.
  const std::string unfused = options.fuse ? Cat(toolchain.compiler.message()) : "fusion is off";
  if (!toolchain.compiler.ok())
    result.remarks.push_back(
        Cat("using prebuilt kernels, unfused: ", toolchain.compiler.message()));
  options.fuse = options.fuse && toolchain.compiler.ok();

  const std::vector<Port> inputs = graph.InputPorts(), outputs = graph.OutputPorts();
  ASSIGN_OR_RETURN(result.passes, RunAndDump(graph, {}, options, dump));
  Plan& plan = result.plan;
  ASSIGN_OR_RETURN(plan,
                   Lower(std::move(graph), toolchain, result.passes, options, options.threads));
  plan.specific = options.cpu ? UsesVnni(plan, *options.cpu) : options.hopper();
  if (options.cpu) plan.isa = options.cpu->isa;
  plan.model_inputs = inputs;
  plan.model_outputs = outputs;
  plan.refusals.assign(result.passes.refusals.begin(), result.passes.refusals.end());
  for (const Step& step : plan.steps) {
    if (step.ops[0] == op::kRoiAlign.name && !options.fuse)
      plan.refusals.push_back({"roi_align", step.ops, {step.name}, unfused});
  }
  if (!options.cpu) ResolvePrebuilt(toolchain, plan);
  if (options.source_only || !toolchain.compiler.ok()) return {};
  const KernelCache cache(CacheFolder(
      options.cache_dir, [&](const std::string& warning) { result.remarks.push_back(warning); }));
  ASSIGN_OR_RETURN(result.build,
                   BuildModules(plan, toolchain, cache, options.threads, options.cancelled));
  if (!result.build.cache.ok())
    result.remarks.push_back(Cat("kernels were not cached: ", result.build.cache.message()));
  return {};
}

}  // namespace

Target TargetFor(const CompileOptions& options, const Graph& graph) {
  Target target = options.cpu ? cpu::MakeTarget(*options.cpu)
                              : CudaTarget(options.arch, options.hopper(), options.gpu,
                                           options.driver_version == 0 && !options.hopper());
  for (Family& family : target.families) {
    if (family.emit) Interpose(options.cancelled, family.emit);
    if (family.propose) Interpose(options.cancelled, family.propose);
  }
  target.chain_pays = std::bind_front(ChainPays, CandidateOptions(options), TypicalSizes(graph));
  return target;
}

std::vector<Target> AllTargets() { return {CudaTarget(90, true), cpu::MakeTarget(HostCpu())}; }

std::vector<std::string> Rules(const std::vector<Target>& targets) {
  std::vector<std::string> rules(std::begin(kPassRules), std::end(kPassRules));
  for (const Target& target : targets) {
    for (const Family& family : target.families) {
      if (family.has(kOptional) && !Contains(rules, family.name)) rules.emplace_back(family.name);
    }
    for (const auto& rule : target.rules) {
      if (!Contains(rules, rule)) rules.emplace_back(rule);
    }
  }
  return rules;
}

Status CheckNames(const Graph& graph, const PassOptions& options) {
  for (const std::string& entry : options.disable) {
    const std::vector<std::string> rules = Rules();
    const std::string rule = entry.substr(0, entry.find('@'));
    if (Contains(rules, rule)) continue;
    return InvalidArgumentError("there is no rule ", Quoted(rule), " to disable",
                                NearNames(rule, rules), ". The rules are ", Join(rules, ", "));
  }
  std::set<std::string> families;
  for (const Target& target : AllTargets()) {
    for (const Family& family : target.families) families.emplace(family.name);
  }
  for (const Node& node : graph.nodes) {
    if (!node.stage || families.contains(node.stage->family)) continue;
    return InvalidArgumentError("the group of ", node, ": ", node.stage->family, " is not one of ",
                                Join(families, ", "));
  }
  return Choices::Resolve(graph, options).status();
}

StatusOr<Compiled> Compile(Graph&& model, CompileOptions options) try {
  const Stopwatch stopwatch;
  Compiled result;
  Dump dump(options);
  const Cancelled cancelled = options.cancelled;
  const Status status = Pipeline(std::move(model), std::move(options), dump, result);
  StopIf(cancelled);
  result.milliseconds = stopwatch.Milliseconds();
  dump.AddPlan(result.plan);
  RETURN_IF_ERROR(dump.Finish(status, result.remarks));
  return result;
} catch (const Unwind&) {
  return CancelledError("the compilation was cancelled");
}

Status Optimize(Graph& graph, const std::vector<std::string>& passes,
                const CompileOptions& options) {
  Dump dump(options);
  std::vector<std::string> remarks;
  return dump.Finish(RunAndDump(graph, passes, options, dump).status(), remarks);
}

}  // namespace detfuse
