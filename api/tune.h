// Checks and times the candidates of a plan.
#pragma once

#include "codegen/tuning.h"
#include "runtime/loaded_plan.h"

namespace detfuse {

struct TuneReport {
  int checked = 0;
  Winners winners;                    // None on the simulator.
  std::vector<std::string> failures;  // Of candidates, which then cannot win.
  std::vector<std::string> skipped;   // Steps that could not be tuned, each with the reason.
};

/// Tries, at the sizes of this call, every candidate whose guard holds. The plan must have been
/// compiled with `all_candidates`. The tensors' elements are not used, and may be the host's.
StatusOr<TuneReport> Tune(const LoadedPlan& loaded, const std::vector<Tensor>& inputs,
                          const std::vector<Tensor>& outputs);

/// Adds the winners to a tuning file, and keeps its other entries.
Status SaveWinners(const Path& path, const GpuInfo& gpu, const Winners& winners);

}  // namespace detfuse
