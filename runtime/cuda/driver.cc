#include "runtime/cuda/driver.h"

#include <dlfcn.h>

#include "base/file.h"

namespace detfuse {

StatusOr<Driver> Driver::Open(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr)
    return UnavailableError("no CUDA driver: ", dlerror(),
                            "; install NVIDIA's driver, 525 or later");
  Driver driver;
#define DETFUSE_LOAD(name, ...)                                                \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(handle, #name)); \
  if (driver.name == nullptr)                                                  \
    return UnavailableError(library, " lacks " #name "; update NVIDIA's driver to 525 or later");
  DETFUSE_DRIVER_FUNCTIONS(DETFUSE_LOAD)
#undef DETFUSE_LOAD

  const cu::Result started = driver.cuInit(0);
  if (started == cu::kStubLibrary) {
    return UnavailableError(library,
                            " is the CUDA toolkit's stub, not a driver; take its folder off ",
                            "LD_LIBRARY_PATH, or install NVIDIA's driver");
  }
  RETURN_IF_ERROR(driver.Check(started, "starting the CUDA driver"));
  RETURN_IF_ERROR(driver.Check(driver.cuDriverGetVersion(&driver.version), "cuDriverGetVersion"));
  return driver;
}

Status Driver::Check(cu::Result result, std::string_view action) const {
  if (result == 0) return {};
  const char* name = nullptr;
  const char* description = nullptr;
  cuGetErrorString(result, &description);
  cuGetErrorName(result, &name);
  return UnavailableError(action, ": ", name ? name : "CUDA error", " (", result,
                          "): ", description ? description : "no description");
}

StatusOr<Driver> OpenCudaDriver() {
  const std::string chosen = Environment("DETFUSE_CUDA_DRIVER");
  return Driver::Open(chosen.empty() ? "libcuda.so.1" : chosen);
}

StatusOr<Driver> OpenSimulator() {
  const Path chosen = Environment("DETFUSE_SIM");
  return Annotate(Driver::Open(chosen.empty() ? FindCompanion("libdetfuse_sim.so") : chosen),
                  "the simulator");
}

}  // namespace detfuse
