#include "codegen/cuda/backend.h"

#include "codegen/cuda/emit.h"
#include "codegen/cuda/nvrtc.h"
#include "ops/reductions.h"
#include "passes/family.h"

namespace detfuse {

Backend CudaBackend(int arch, int driver_version) {
  const auto generate = [arch](const Schedule& schedule,
                               const Provider& provider) -> std::vector<Kernel> {
    if (IsGemm(schedule.family)) return {EmitGemm(schedule, arch)};
    if (schedule.family == Family::kRoiAlign) return {EmitRoiAlign(schedule)};
    if (schedule.anchor && IsReduction(*schedule.anchor))
      return EmitRows(schedule, provider.scratch);
    return {EmitRuns(schedule)};
  };
  const StatusOr<Nvrtc> nvrtc = Nvrtc::Find(arch, driver_version);
  if (!nvrtc.ok()) return {arch, 0, generate, nvrtc.status()};
  return {.arch = arch,
          .generate = generate,
          .identity = Cat(nvrtc->version(), " ", Join(nvrtc->Options(arch), " ")),
          .compile = [nvrtc, arch](Module& module) { return nvrtc->Compile(module, arch); }};
}

}  // namespace detfuse
