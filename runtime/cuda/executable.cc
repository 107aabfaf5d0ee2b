#include "runtime/cuda/executable.h"

namespace detfuse {

StatusOr<const Plan*> ChoosePlan(const std::vector<Plan>& plans, int arch, const std::string& gpu) {
  const Plan* best = nullptr;
  std::string compiler;
  for (const Plan& plan : plans) {
    if (plan.on_cpu()) continue;
    compiler = Cat(" by NVRTC ", CudaVersionText(plan.compiler_version));
    const bool runs = plan.specific ? plan.arch == arch : plan.arch <= arch;
    if (runs &&
        (!best || std::pair(plan.arch, plan.specific) > std::pair(best->arch, best->specific)))
      best = &plan;
  }
  if (best) return best;
  return UnavailableError("the model was compiled for ", ArchNames(plans), compiler,
                          ", and no cubin or PTX of those runs on ", gpu,
                          "; compile it with --arch sm_", arch, arch == 90 ? "a" : "",
                          arch < 75 ? " and NVRTC 12" : "");
}

static Status CheckDriver(const Plan& plan, const Driver& driver, const std::string& gpu) {
  const int major = plan.compiler_version / 1000;
  if (major <= driver.version / 1000) return {};
  return UnavailableError("the kernels were built by NVRTC ",
                          CudaVersionText(plan.compiler_version), ", which is too new for ", gpu,
                          "; install a driver for CUDA ", major, ", or compile with NVRTC ",
                          driver.version / 1000);
}

static Status CheckFirstGpu(const std::vector<Plan>& plans) {
  ASSIGN_OR_RETURN(const Driver driver, OpenCudaDriver());
  ASSIGN_OR_RETURN(const GpuInfo gpu, FindGpu(driver, std::nullopt));
  const std::string name = Describe(driver, gpu);
  ASSIGN_OR_RETURN(const Plan* plan, ChoosePlan(plans, gpu.arch, name));
  RETURN_IF_ERROR(CheckDriver(*plan, driver, name));
  if (plan->arch / 10 != gpu.arch / 10 && plan->compiler_version > driver.version)
    return UnavailableError("no cubin fits ", name, ", and the PTX is newer than that driver");
  return {};
}

bool PrefersCpu(const std::vector<Plan>& plans,
                const std::function<void(const std::string&)>& remark) {
  if (!Contains(plans, true, &Plan::on_cpu)) return false;
  if (!Contains(plans, false, &Plan::on_cpu)) return true;
  const Status fits = CheckFirstGpu(plans);
  if (!fits.ok()) remark(Cat("using the CPU, since ", fits.message()));
  return !fits.ok();
}

StatusOr<std::shared_ptr<const GpuExecutable>> GpuExecutable::Load(std::shared_ptr<Gpu> gpu,
                                                                   Plan plan,
                                                                   Validation::Options validation,
                                                                   cu::Stream stream) {
  RETURN_IF_ERROR(CheckDriver(plan, gpu->driver(), gpu->Describe()));
  for (Step& step : plan.steps) {
    for (Variant& variant : step.variants) {
      for (Condition& condition : variant.guard) {
        if (condition.value.symbol() == symbols::kArch) condition.value = gpu->info().arch;
      }
    }
  }
  std::shared_ptr<GpuExecutable> loaded(
      new GpuExecutable(std::move(gpu), std::move(plan), std::move(validation)));
  const Gpu::Scope scope(loaded->gpu());
  for (const Module& module : loaded->plan().modules) RETURN_IF_ERROR(loaded->LoadModule(module));
  for (const Launch* launch : loaded->launches()) RETURN_IF_ERROR(loaded->LoadFunction(*launch));
  RETURN_IF_ERROR(loaded->UploadConstants(stream));
  return loaded;
}

GpuExecutable::~GpuExecutable() {
  const Gpu::Scope scope(*gpu_);
  for (const cu::Module module : modules_) gpu_->driver().cuModuleUnload(module);
}

Status GpuExecutable::LoadModule(const Module& module) {
  const Driver& driver = gpu_->driver();
  cu::Module handle = nullptr;
  // The cubin goes first: a driver older than the compiler refuses its PTX but runs its cubins.
  cu::Result result = cu::kNoBinaryForGpu;
  if (!module.binary.empty()) result = driver.cuModuleLoadData(&handle, module.binary.data());
  if (result == cu::kNoBinaryForGpu || result == cu::kInvalidImage || result == cu::kInvalidSource)
    result = driver.cuModuleLoadData(&handle, module.assembly.c_str());
  if (result == 0) modules_.push_back(handle);
  if (result == 0) return {};
  const std::string nvrtc = CudaVersionText(plan().compiler_version);
  Status status =
      driver.Check(result, Cat("loading ", module.name, " (built for ", ArchName(plan()),
                               " by NVRTC ", nvrtc, ") on ", gpu_->Describe()));
  if (result != cu::kUnsupportedPtxVersion) return status;
  return UnavailableError(
      status.message(), ". No cubin fits, and the PTX is newer than the driver: install a ",
      "driver for CUDA ", nvrtc, ", or compile with --arch sm_", gpu_->info().arch);
}

Status GpuExecutable::LoadFunction(const Launch& launch) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  const Driver& driver = gpu_->driver();
  cu::Function& function = functions_[&launch];
  cu::Result result =
      driver.cuModuleGetFunction(&function, modules_[launch.module], launch.entry.c_str());
  if (result == 0 && launch.shared_bytes > kDefaultSharedBytes) {
    result = driver.cuFuncSetAttribute(function, cu::kMaxDynamicSharedBytes, launch.shared_bytes);
  }
  return driver.Check(result, Cat("loading kernel ", launch.entry));
}

Status GpuExecutable::UploadConstants(cu::Stream stream) {
  const int64_t bytes = plan().constant_bytes;
  if (bytes == 0) return {};
  ASSIGN_OR_RETURN(constants_, gpu_->Allocate(bytes));
  const Driver& driver = gpu_->driver();
  RETURN_IF_ERROR(
      driver.Check(driver.cuMemcpyHtoDAsync_v2(constants(), plan().constants.get(), bytes, stream),
                   "copying the weights to the GPU"));
  return gpu_->Synchronize(stream);
}

}  // namespace detfuse
