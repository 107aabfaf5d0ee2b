// Which kernel family computes an anchor.
#pragma once

#include "passes/analysis/context.h"

namespace detfuse {

/// Whether `family` can compute `anchor` on the options' target.
Decision CanRun(Family family, const Node& anchor, const PassOptions& options);

/// The fastest family that can, and may. Those passed over are added to `refusals`, if it is given.
Family ChooseFamily(const Node& anchor, const PassContext& context,
                    std::vector<Refusal>* refusals = nullptr);

/// The GPU's tiled convs.
inline bool IsGemm(Family family) {
  return family == Family::kConvMma || family == Family::kConvTiled;
}

/// The CPU's convs, whose filters are packed in an order of their own.
inline bool PacksFilter(Family family) {
  return family == Family::kConvPacked || family == Family::kConvWinograd;
}

/// Whether this family is slow, or cannot run, unless it reads those as vectors of channels.
bool NeedsChannelVectors(Family family, const Node& anchor);
/// The same for one of them on the CPU, where the packed conv and RoIAlign convert as they go.
bool CpuNeedsChannelVectors(Family family, const Node& anchor, int map);

}  // namespace detfuse
