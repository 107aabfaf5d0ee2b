// Checks and times the candidates of a plan.
#pragma once

#include "codegen/tuning.h"
#include "runtime/cuda/executable.h"

namespace detfuse {

struct TuneReport {
  int checked = 0;
  TunedChoices tuned;                 // None on the simulator.
  std::vector<std::string> failures;  // Of candidates, which then cannot win.
  std::vector<std::string> skipped;   // Steps that could not be tuned, each with the reason.
};

/// Hears of each candidate before it launches, with no outcome, and again after. The outcome is
/// its microseconds, which are 0 on the simulator, or why it failed.
using TuneObserver = std::function<Status(const Step&, const Variant&, const Bindings&,
                                          const std::optional<StatusOr<double>>& outcome)>;

/// Tries, at the sizes of this call, every candidate whose guard holds. The plan must have been
/// compiled with `all_candidates`. The tensors' elements are not used, and may be the host's.
/// A candidate that faults ends the tuning, and its verdict keeps it out of the next.
StatusOr<TuneReport> Tune(const GpuExecutable& executable, const std::vector<Tensor>& inputs,
                          const std::vector<Tensor>& outputs, const TuneObserver& observe = {});

/// Adds the tuned choices to a tuning file, and keeps its other entries.
Status SaveTuning(const Path& path, const GpuInfo& gpu, const TunedChoices& tuned);

}  // namespace detfuse
