// Which kernel family computes an anchor.
#pragma once

#include "passes/decision.h"
#include "passes/options.h"

namespace detfuse {

/// Whether `family` can compute `anchor` on this architecture.
Decision CanRun(Family family, const Node& anchor, int arch);

/// The fastest family that can. Those passed over are added to `refusals`, if it is given.
Family ChooseFamily(const Node& anchor, const PassOptions& options,
                    std::vector<Refusal>* refusals = nullptr);

inline bool IsGemm(Family family) {
  return family == Family::kConvMma || family == Family::kConvTiled;
}

}  // namespace detfuse
