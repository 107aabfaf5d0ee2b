// When the data flow lets one kernel compute the groups of two convs.
#pragma once

#include "passes/analysis/views.h"

namespace detfuse {

/// Whether `second` is a 1x1 conv on a value of `first`, pixel for pixel, and needs nothing else
/// that `first` writes.
bool CanChain(const Nodes& first, const Nodes& second, const Storage& storage);

}  // namespace detfuse
