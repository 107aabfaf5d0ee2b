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
  if (gpus.empty()) return UnavailableError("the driver lists no GPU");
  return UnavailableError(
      "there is no sm_", *arch, " GPU, only ",
      Join(gpus, ", ", [](const GpuInfo& gpu) { return Cat("sm_", gpu.arch); }));
}

StatusOr<std::shared_ptr<Gpu>> FindContext(cu::Context context, cu::Stream stream,
                                           std::optional<int> ordinal) {
  constexpr uintptr_t kLastSpecialStream = 2;  // The default streams belong to every context.
  ASSIGN_OR_RETURN(const Driver driver, OpenCudaDriver());
  if (!context && reinterpret_cast<uintptr_t>(stream) > kLastSpecialStream) {
    RETURN_IF_ERROR(driver.Check(driver.cuStreamGetCtx(stream, &context), "the stream"));
  }
  const bool named = context != nullptr;
  if (!named)
    RETURN_IF_ERROR(driver.Check(driver.cuCtxGetCurrent(&context), "the thread's context"));
  if (context) {
    ASSIGN_OR_RETURN(std::shared_ptr<Gpu> gpu, Gpu::Borrow(driver, context));
    if (!ordinal || gpu->info().device == *ordinal) return gpu;
    if (named)
      return InvalidArgumentError("the context or stream is on GPU ", gpu->info().device, ", not ",
                                  *ordinal);
  }
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus(driver));
  const size_t index = ordinal.value_or(0);
  if (index >= gpus.size())
    return UnavailableError("there is no GPU ", ordinal.value_or(0), "; the driver lists ",
                            gpus.size());
  return Gpu::Open(driver, gpus[index]);
}

}  // namespace detfuse
