// The ways in which a GPU can compute a conv.
#pragma once

#include "passes/analysis/target.h"

namespace detfuse {

/// `hopper` allows those on `wgmma`, which may also compute a 1x1 conv that is chained.
std::vector<Candidate> ProposeGemms(int arch, bool hopper, const Problem& problem);

std::vector<Candidate> ProposeDepthwise(int arch, const Problem& problem);

}  // namespace detfuse
