#include "runtime/cuda/driver.h"

#include <dlfcn.h>

#include "base/file.h"

namespace detfuse {
namespace {

// A container sees the machine's PCI devices even if it was given no GPU.
bool HasNvidiaDevice() {
  std::error_code error;
  for (std::filesystem::directory_iterator device("/sys/bus/pci/devices", error), end;
       !error && device != end; device.increment(error)) {
    char vendor[7] = {};
    const Descriptor file(OpenToRead(device->path() / "vendor"));
    if (read(file.number, vendor, 6) == 6 && std::string_view(vendor) == "0x10de") return true;
  }
  return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/nvmap", F_OK) == 0;
}

}  // namespace

StatusOr<Driver> Driver::Start(void* handle, const std::string& library) {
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
  const std::string library = chosen.empty() ? "libcuda.so.1" : chosen;
  if (void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL))
    return Driver::Start(handle, library);
  const std::string why = dlerror();
  if (!chosen.empty())
    return UnavailableError("DETFUSE_CUDA_DRIVER names a library that cannot be opened: ", why);
  if (!HasNvidiaDevice()) return UnavailableError("this machine has no NVIDIA device");
  return UnavailableError("no CUDA driver: ", why,
                          "; install NVIDIA's driver, 525 or later, or give this container a GPU");
}

StatusOr<Driver> OpenSimulator() {
  ASSIGN_OR_RETURN(void* handle,
                   Annotate(OpenCompanion("libdetfuse_sim.so", "DETFUSE_SIM"), "the simulator"));
  return Annotate(Driver::Start(handle, "its library"), "the simulator");
}

}  // namespace detfuse
