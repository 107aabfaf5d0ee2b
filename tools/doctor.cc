#include <set>

#include "base/parallel.h"
#include "codegen/cpu/backend.h"
#include "codegen/cuda/nvrtc.h"
#include "compiler/compare.h"
#include "ir/text.h"
#include "ops/interpreter.h"
#include "ops/ops.h"
#include "runtime/random.h"
#include "tools/job.h"

namespace detfuse {
namespace {

constexpr char kProbe[] = R"(
graph @probe(%x: f16[1,16,8,8]) {
  %w = random 1 0.2 : f16[16,16,3,3]
  %0 = conv(%x, %w) {pads=[1,1,1,1]}
  %y = relu(%0)
  return %y
})";

// Compiles, runs and checks a small conv.
Status TrySmallConv(const Device& device) {
  ASSIGN_OR_RETURN(const Graph graph, Parse(kProbe, Ops()));
  ASSIGN_OR_RETURN(const Tensor x,
                   Tensor::Allocate(DType::kF16, Evaluate(graph.InputPorts()[0].type.shape, {})));
  FillRandom(x, 2, -1, 1);
  Flags flags;
  flags.options.cache_dir.clear();
  flags.options.dumps = false;
  ASSIGN_OR_RETURN(const CompileOptions options, OptionsFor(flags, device));
  ASSIGN_OR_RETURN(Compiled compiled, CompileFor(flags, graph.Clone(), options));
  ASSIGN_OR_RETURN(const Results results, RunPlan(device, flags, std::move(compiled.plan), {x}));
  ASSIGN_OR_RETURN(const Results expected, Interpret(graph, {x}));
  ASSIGN_OR_RETURN(const Difference worst, Compare(results.outputs[0], expected.outputs[0]));
  return worst.error <= Tolerance(graph, Precision::kFp16) ? OkStatus()
                                                           : InternalError("off by ", worst.error);
}

template <class... Parts>
void Row(std::string label, const Parts&... parts) {
  label.resize(11, ' ');
  std::cout << Cat(label, parts..., "\n");
}

// Returns the first test that failed. A missing driver is no failure.
Status Examine(const std::string& label, const StatusOr<Driver>& driver, size_t most) {
  const StatusOr<std::vector<GpuInfo>> gpus = driver.ok() ? ListGpus(*driver) : driver.status();
  Status status;
  if (!gpus.ok()) {
    Row(label, "none: ", gpus.status().message());
    return status;
  }
  Row(label, "driver for CUDA ", CudaVersionText(driver->version), " with ",
      Join(*gpus, ", ", [](const GpuInfo& gpu) { return Cat("sm_", gpu.arch); }));
  for (size_t i = 0; i < std::min(most, gpus->size()); ++i) {
    const Status probe = TrySmallConv({DeviceKind::kCuda, {(*gpus)[i].arch}, *driver, (*gpus)[i]});
    Row("", (*gpus)[i].name, ": a test conv ", probe.ok() ? "passed" : "FAILED: ", probe.message());
    if (!probe.ok()) status.Update(UnavailableError("the test conv failed on ", (*gpus)[i].name));
  }
  return status;
}

}  // namespace

Status DoctorCommand(const Flags&) {
  std::set<std::string> paths;
  for (const std::string& library : Nvrtc::Candidates()) {
    const StatusOr<Nvrtc> nvrtc = Nvrtc::Open(library);
    std::error_code ignored;
    if (!nvrtc.ok() || !paths.insert(std::filesystem::canonical(nvrtc->path(), ignored)).second)
      continue;
    Row("NVRTC", CudaVersionText(nvrtc->version()), " for sm_", nvrtc->archs().front(), " to sm_",
        nvrtc->archs().back(), ", at ", nvrtc->path());
  }
  if (paths.empty()) Row("NVRTC", "none: ", Nvrtc::Find(CompileOptions().arch).status().message());
  Status status = Examine("GPU", OpenCudaDriver(), SIZE_MAX);
  status.Update(Examine("simulator", OpenSimulator(), 1));
  if (const Status llvm = cpu::FindLlvm().status(); !llvm.ok()) {
    Row("CPU", HostCpu().isa, ", which runs only artifacts: ", llvm.message());
  } else {
    const Status probe = TrySmallConv({DeviceKind::kCpu, {.cpu = &HostCpu()}});
    Row("CPU", HostCpu().isa, " on ", UsableCores(), " cores: a test conv ",
        probe.ok() ? "passed" : "FAILED: ", probe.message());
    if (!probe.ok()) status.Update(UnavailableError("the test conv failed on the CPU"));
  }
  const Path cache = DefaultCacheFolder();
  Row("cache", cache.empty() ? "none; set DETFUSE_CACHE_DIR" : cache.string());
  return status;
}

}  // namespace detfuse
