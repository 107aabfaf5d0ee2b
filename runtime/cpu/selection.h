// What a launch must know of the CPU's selection kernels.
#pragma once

#include "runtime/cpu/kernel.h"

namespace detfuse {

inline constexpr int kSearchedRows = 512;  // By one item of `arg_max`.
/// To find the best n of a row, a kernel holds at most this many ranks more than 2n, or than the
/// row has.
inline constexpr int kSpareRanks = 48;
inline constexpr int kBoxesInGroup = 8;  // `nms` has room for this many more than it can keep.

}  // namespace detfuse
