// How the filters of a dense conv that runs down strips fill the registers, and lie in memory.
#pragma once

#include "codegen/cpu/product.h"

namespace detfuse::cpu {

/// Its `width` counts filters, whatever their lanes. A planar map has no neighbouring channels.
Tiling StripTiling(const Node& conv, const Cpu& cpu, bool planar);

/// The floats that a panel has for each tap.
int64_t TapFloats(const Node& conv, const Cpu& cpu, const Tiling& tiling);

/// The panels of the code's conv, each ordered by tap and then by channel.
Value PlaceStripFilter(Code& code, const Tiling& tiling);

/// For each pixel of a pass, its sums with one lane for each filter.
std::vector<Values> JoinLanes(const Values& sums, const Tiling& tiling);

}  // namespace detfuse::cpu
