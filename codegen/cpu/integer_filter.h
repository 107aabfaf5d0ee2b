// The filter of an integer conv, in the order in which the micro-kernel reads it.
#pragma once

#include "codegen/cpu/product.h"

namespace detfuse::cpu {

/// The fastest that is exact for this conv's weights, whatever its map holds.
Word ChooseWord(const Node& conv, const Cpu& cpu);

/// Returns the address of the panels, which are ordered by group. A panel has a row of `width`
/// words for each word of depth, which runs over taps and then channels, and one more row with the
/// sum of each filter. The filter's zero points are already subtracted, and what it lacks is zero.
Dim PlaceIntegerFilter(const Code& code, Word word, int64_t width);

}  // namespace detfuse::cpu
