#include "codegen/cuda/backend.h"

#include "codegen/cuda/nvrtc.h"

namespace detfuse {

Toolchain CudaToolchain(int arch, bool hopper, int driver_version) {
  Toolchain toolchain{arch};
  const StatusOr<Nvrtc> nvrtc = Nvrtc::Find(arch, driver_version);
  toolchain.compiler = nvrtc.status();
  if (!nvrtc.ok()) return toolchain;
  toolchain.compiler_version = nvrtc->version();
  toolchain.identity = Cat(nvrtc->version(), " ", Join(nvrtc->Options(arch, hopper), " "));
  toolchain.compile = [=](Module& module, const Cancelled& cancelled) {
    return nvrtc->Compile(module, arch, hopper, cancelled);
  };
  return toolchain;
}

}  // namespace detfuse
