// Inputs for the verbs that can do without the user's.
#pragma once

#include "ir/graph.h"

namespace detfuse {

/// Those that were not given are random, with sizes from the ports or from the others, and a note
/// says so. The graph tells which are boxes.
StatusOr<std::vector<Tensor>> CompleteInputs(const std::vector<Port>& ports, const Graph& model,
                                             NamedTensors given);

}  // namespace detfuse
