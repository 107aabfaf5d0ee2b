#include "api/compile.h"

#include "api/dump.h"
#include "codegen/cpu/backend.h"
#include "codegen/cuda/backend.h"
#include "codegen/lower.h"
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
  ASSIGN_OR_RETURN(
      const Backend backend,
      options.cpu ? cpu::MakeBackend(*options.cpu, options.assembly || !options.dump_dir.empty())
                  : CudaBackend(options, options.driver_version));
  // Without NVRTC nothing can fuse, but the prebuilt kernels still run RoIAlign and pointwise ops.
  result.nvrtc = backend.compiler;
  options.fuse = options.fuse && backend.compiler.ok();

  ASSIGN_OR_RETURN(result.passes, RunAndDump(graph, {}, options, dump));
  ASSIGN_OR_RETURN(result.plan,
                   Lower(std::move(graph), backend, result.passes, options, options.threads));
  if (options.source_only || !backend.compiler.ok()) return {};
  ASSIGN_OR_RETURN(result.build, BuildModules(result.plan, backend, KernelCache(options.cache_dir),
                                              options.threads));
  return {};
}

}  // namespace

StatusOr<Compiled> Compile(Graph&& model, CompileOptions options) {
  const Stopwatch stopwatch;
  Compiled result;
  Dump dump(options.dump_dir);
  Status status = Pipeline(std::move(model), std::move(options), dump, result);
  result.milliseconds = stopwatch.Milliseconds();
  dump.AddSources(result.plan);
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
