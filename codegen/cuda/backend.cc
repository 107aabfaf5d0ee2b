#include "codegen/cuda/backend.h"

#include "codegen/cuda/candidates.h"
#include "codegen/cuda/emit.h"
#include "codegen/cuda/nvrtc.h"
#include "ops/reductions.h"

namespace detfuse {
namespace {

std::vector<Kernel> Generate(int arch, const Schedule& schedule, const Provider& provider) {
  if (schedule.family == Family::kRoiAlign) return {EmitRoiAlign(schedule, arch)};
  if (schedule.anchor && schedule.anchor->has(kReduces))
    return EmitRows(schedule, provider.scratch);
  return {EmitRuns(schedule)};
}

}  // namespace

Backend CudaBackend(const PassOptions& options, int driver_version) {
  const int arch = options.arch;
  const bool hopper = options.hopper();
  Backend backend{arch, 0, std::bind_front(Generate, arch),
                  std::bind_front(ProposeCandidates, arch, hopper)};
  const StatusOr<Nvrtc> nvrtc = Nvrtc::Find(arch, driver_version);
  backend.compiler = nvrtc.status();
  if (!nvrtc.ok()) return backend;
  backend.compiler_version = nvrtc->version();
  backend.identity = Cat(nvrtc->version(), " ", Join(nvrtc->Options(arch, hopper), " "));
  backend.compile = [=](Module& module, const Cancelled& cancelled) {
    return nvrtc->Compile(module, arch, hopper, cancelled);
  };
  return backend;
}

}  // namespace detfuse
