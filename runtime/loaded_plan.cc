#include "runtime/loaded_plan.h"

namespace detfuse {

StatusOr<std::shared_ptr<const LoadedPlan>> LoadedPlan::Load(std::shared_ptr<Gpu> gpu, Plan plan,
                                                             Probation::Options checks) {
  std::shared_ptr<LoadedPlan> loaded(
      new LoadedPlan(std::move(gpu), std::move(plan), std::move(checks)));
  const Gpu::Scope scope(loaded->gpu());
  for (const Module& module : loaded->plan_.modules) RETURN_IF_ERROR(loaded->LoadModule(module));
  for (const Step& step : loaded->plan_.steps) {
    for (const Variant& variant : step.variants) {
      for (const Launch& launch : variant.launches) RETURN_IF_ERROR(loaded->LoadFunction(launch));
    }
  }
  RETURN_IF_ERROR(loaded->UploadConstants());
  return loaded;
}

LoadedPlan::~LoadedPlan() {
  const Gpu::Scope scope(*gpu_);
  for (const cu::Module module : modules_) gpu_->driver().cuModuleUnload(module);
}

Status LoadedPlan::LoadModule(const Module& module) {
  const Driver& driver = gpu_->driver();
  cu::Module handle = nullptr;
  // The cubin goes first: a driver older than the compiler refuses its PTX but runs its cubins.
  cu::Result result = cu::kNoBinaryForGpu;
  if (!module.binary.empty()) result = driver.cuModuleLoadData(&handle, module.binary.data());
  if (result == cu::kNoBinaryForGpu)
    result = driver.cuModuleLoadData(&handle, module.assembly.c_str());
  if (result == 0) modules_.push_back(handle);
  return driver.Check(result, Cat("loading ", module.name, " (built for sm_", plan_.arch, ") on ",
                                  gpu_->info().name, " (sm_", gpu_->info().arch,
                                  ", driver for CUDA ", CudaVersionText(driver.version), ")"));
}

Status LoadedPlan::LoadFunction(const Launch& launch) {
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

Status LoadedPlan::UploadConstants() {
  const int64_t bytes = plan_.constant_bytes;
  if (bytes == 0) return {};
  ASSIGN_OR_RETURN(constants_, gpu_->Allocate(bytes));
  const Driver& driver = gpu_->driver();
  RETURN_IF_ERROR(
      driver.Check(driver.cuMemcpyHtoDAsync_v2(constants(), plan_.constants.get(), bytes, nullptr),
                   "copying the weights to the GPU"));
  return gpu_->Synchronize(nullptr);
}

}  // namespace detfuse
