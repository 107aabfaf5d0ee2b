// Launches `paste_masks`. Both back ends' kernels take the same arguments.
#include "codegen/families.h"
#include "codegen/prebuilt.h"
#include "ops/embedded.h"
#include "ops/masks.h"
#include "runtime/cpu/kernel.h"

namespace detfuse {
namespace {

Kernel LaunchPaste(const Schedule& schedule, int arch) {
  constexpr int kThreads = 128;
  const std::string entry = op::kPasteMasks;
  const std::vector<Access>& loads = schedule.anchor_loads;
  const Shape &mask = loads[0].view.shape, &shape = schedule.shape();
  const int band_rows = arch == 0 ? 64 : 16;
  const Dim bands = CeilDiv(shape[1], band_rows);
  Shape arguments;
  for (const View& view : {loads[0].view, loads[1].view, schedule.body.stores[0].view})
    AppendView(arguments, view);
  arguments.insert(arguments.end(), {mask[1], mask[2], shape[1], shape[2], band_rows, bands});
  Kernel kernel = HandWritten(entry, shape[0] * bands, std::move(arguments));
  if (arch == 0) {
    kernel.launch.scratch_bytes = shape[2] * 2 * SizeOf(DType::kF32) + kScratchHeaderBytes;
  } else {
    const DeviceFiles& files = EmbeddedFiles();
    kernel.module = {entry, InlineIncludes(files.at("ops/device/paste_masks.cuh"), files)};
    kernel.launch.threads = kThreads;
  }
  return kernel;
}

}  // namespace

void AddMaskFamilies(std::vector<Family>& table, int arch) {
  AddForEach(
      table, {op::kPasteMasks},
      {.features = kNoEpilogue,
       .schedule =
           [](Schedule& schedule, const LaneLimits& limits) {
             return schedule.body.nodes.size() == 1 ? 1 : ScheduleElementwise(schedule, limits);
           },
       .emit = [arch](const Schedule& schedule,
                      const Allocator&) { return std::vector{LaunchPaste(schedule, arch)}; }});
}

}  // namespace detfuse
