// The ways in which a GPU can compute a conv.
#pragma once

#include "codegen/toolchain.h"

namespace detfuse {

/// None for other ops. `hopper` allows those on `wgmma`.
std::vector<Candidate> ProposeCandidates(int arch, bool hopper, const Problem& problem);

}  // namespace detfuse
