#include "api/compile.h"

#include "api/dump.h"
#include "codegen/cuda/lower.h"
#include "runtime/stopwatch.h"

namespace detfuse {
namespace {

StatusOr<PassReport> RunAndDump(Graph& graph, std::vector<std::string> passes,
                                const PassOptions& options, Dump& dump) {
  if (passes.empty()) passes = DefaultPipeline(graph, options);
  dump.AddGraph("input", graph);
  return RunPasses(graph, passes, options, std::bind_front(&Dump::AddGraph, &dump));
}

Status Pipeline(Graph graph, CompileOptions options, Dump& dump, Compiled& result) {
  // Without NVRTC nothing can fuse, but the prebuilt kernels still run RoIAlign and pointwise ops.
  const StatusOr<Nvrtc> nvrtc = Nvrtc::Find(options.arch, options.driver_version);
  result.nvrtc = nvrtc.status();
  options.fuse = options.fuse && nvrtc.ok();

  ASSIGN_OR_RETURN(result.passes, RunAndDump(graph, {}, options, dump));
  ASSIGN_OR_RETURN(result.plan, LowerToCuda(graph, {options.arch, nvrtc.status()}));
  dump.AddSources(result.plan);
  if (options.source_only || !nvrtc.ok()) return {};
  ASSIGN_OR_RETURN(result.build, BuildModules(result.plan, *nvrtc, KernelCache(options.cache_dir),
                                              options.threads));
  return {};
}

}  // namespace

StatusOr<Compiled> Compile(const Graph& model, CompileOptions options) {
  const Stopwatch stopwatch;
  Compiled result;
  Dump dump(options.dump_dir);
  Status status = Pipeline(model.Clone(), std::move(options), dump, result);
  result.milliseconds = stopwatch.Milliseconds();
  status.Update(dump.Write());  // A failed compilation is the one most worth dumping.
  RETURN_IF_ERROR(status);
  return result;
}

Status Optimize(Graph& graph, const std::vector<std::string>& passes,
                const CompileOptions& options) {
  Dump dump(options.dump_dir);
  Status status = RunAndDump(graph, passes, options, dump).status();
  status.Update(dump.Write());
  return status;
}

}  // namespace detfuse
