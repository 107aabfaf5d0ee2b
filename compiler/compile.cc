#include "compiler/compile.h"

#include "base/stopwatch.h"
#include "codegen/cpu/backend.h"
#include "codegen/cuda/backend.h"
#include "codegen/cuda/nvrtc.h"
#include "codegen/lower.h"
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
  if (passes.empty()) passes = DefaultPipeline(graph, options);
  ASSIGN_OR_RETURN(PassReport report, RunPasses(graph, passes, options, observe));
  dump.AddTimings(report);
  return report;
}

// A GPU that is newer than every NVRTC gets the portable code for the newest that one knows.
void SettleTarget(CompileOptions& options, Compiled& result) {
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
void SettlePrebuilt(const Backend& backend, Plan& plan) {
  const bool rebuild = backend.compiler.ok() && backend.compiler_version < PrebuiltVersion();
  plan.compiler_version = backend.compiler.ok() ? backend.compiler_version : PrebuiltVersion();
  for (Module& module : plan.modules) {
    if (rebuild) module.binary.clear();
  }
}

Status Pipeline(Graph graph, CompileOptions options, Dump& dump, Compiled& result) {
  SettleTarget(options, result);
  ASSIGN_OR_RETURN(Backend backend,
                   options.cpu ? cpu::MakeBackend(*options.cpu, options.assembly || dump.wanted())
                               : CudaBackend(options, options.driver_version));
  Interpose(options.cancelled, options.observe);
  Interpose(options.cancelled, options.on_rewrite);
  Interpose(options.cancelled, backend.generate);
  if (backend.propose) Interpose(options.cancelled, backend.propose);
  // Without NVRTC nothing can fuse, but the prebuilt kernels still run RoIAlign and pointwise ops.
  const std::string unfused = options.fuse ? Cat(backend.compiler.message()) : "fusion is off";
  if (!backend.compiler.ok())
    result.remarks.push_back(Cat("using prebuilt kernels, unfused: ", backend.compiler.message()));
  options.fuse = options.fuse && backend.compiler.ok();

  const std::vector<Port> inputs = graph.InputPorts(), outputs = graph.OutputPorts();
  ASSIGN_OR_RETURN(result.passes, RunAndDump(graph, {}, options, dump));
  Plan& plan = result.plan;
  ASSIGN_OR_RETURN(plan, Lower(std::move(graph), backend, result.passes, options, options.threads));
  plan.specific = options.hopper();
  plan.model_inputs = inputs;
  plan.model_outputs = outputs;
  plan.refusals.assign(result.passes.refusals.begin(), result.passes.refusals.end());
  for (const Step& step : plan.steps) {
    if (step.ops[0] == "roi_align" && !options.fuse)
      plan.refusals.push_back({"roi_align", step.ops, {step.name}, unfused});
  }
  if (!options.cpu) SettlePrebuilt(backend, plan);
  if (options.source_only || !backend.compiler.ok()) return {};
  const KernelCache cache(CacheFolder(
      options.cache_dir, [&](const std::string& warning) { result.remarks.push_back(warning); }));
  ASSIGN_OR_RETURN(result.build,
                   BuildModules(plan, backend, cache, options.threads, options.cancelled));
  if (!result.build.cache.ok())
    result.remarks.push_back(Cat("kernels were not cached: ", result.build.cache.message()));
  return {};
}

}  // namespace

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
  return absl::CancelledError("the compilation was cancelled");
}

Status Optimize(Graph& graph, const std::vector<std::string>& passes,
                const CompileOptions& options) {
  Dump dump(options);
  std::vector<std::string> remarks;
  return dump.Finish(RunAndDump(graph, passes, options, dump).status(), remarks);
}

}  // namespace detfuse
