// Which kernel family computes an anchor.
#pragma once

#include "passes/context.h"

namespace detfuse {

/// Whether `family` can compute `anchor` on this architecture.
Decision CanRun(Family family, const Node& anchor, int arch);

/// The fastest family that can, and may. Those passed over are added to `refusals`, if it is given.
Family ChooseFamily(const Node& anchor, const PassContext& context,
                    std::vector<Refusal>* refusals = nullptr);

inline bool IsGemm(Family family) {
  return family == Family::kConvMma || family == Family::kConvTiled;
}

/// How many operands, from the data operand on, are an anchor's maps and filter.
int CountMaps(const Node& anchor);

/// Whether this family is slow, or cannot run, unless it reads those as vectors of channels.
bool NeedsChannelVectors(Family family, const Node& anchor);

}  // namespace detfuse
