#include "runtime/cuda/device.h"

#include "base/file.h"

namespace detfuse {
namespace {

StatusOr<Driver> OpenUnlessOverridden(const char* variable, const std::string& library) {
  const std::string chosen = Environment(variable);
  return Driver::Open(chosen.empty() ? library : chosen);
}

}  // namespace

StatusOr<Driver> OpenCudaDriver() {
  return OpenUnlessOverridden("DETFUSE_CUDA_DRIVER", "libcuda.so.1");
}

StatusOr<Driver> OpenSimulator() {
  return Annotate(OpenUnlessOverridden("DETFUSE_SIM", FindCompanion("libdetfuse_sim.so")),
                  "the simulator");
}

StatusOr<GpuInfo> FindGpu(const Driver& driver, std::optional<int> arch) {
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus(driver));
  for (const GpuInfo& gpu : gpus) {
    if (arch.value_or(gpu.arch) == gpu.arch) return gpu;
  }
  if (gpus.empty()) return Unavailable("the driver lists no GPU");
  return Unavailable("there is no sm_", *arch, " GPU, only ",
                     Join(gpus, ", ", [](const GpuInfo& gpu) { return Cat("sm_", gpu.arch); }));
}

}  // namespace detfuse
