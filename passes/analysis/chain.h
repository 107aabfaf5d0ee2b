// When the data flow lets one kernel compute several stages.
#pragma once

#include "passes/analysis/target.h"

namespace detfuse {

/// Each stage's map must be a value of the stage before, and it may need nothing else that the
/// earlier ones write. Whether the target has a kernel for them is for its candidates to say.
Decision CheckChain(std::span<const Nodes> stages, const Storage& storage, const Target& target);

}  // namespace detfuse
