// The filter of an integer conv, in the order in which the micro-kernel reads it.
#pragma once

#include "codegen/cpu/product.h"

namespace detfuse::cpu {

struct IntegerPlan {
  Word word;
  /// Whether the weights keep their zero points, for which each pixel's own sum then makes up.
  /// Without them some would not fit in a byte.
  bool offset = false;

  /// A panel's rows after those of its `words`. The first has the sum of each filter's true
  /// weights. Then comes what its packed weights lack of those, or the count of its strays and room
  /// for them.
  int64_t ExtraRows(int64_t words, int64_t width) const {
    if (word == Word::kPairedBytes) return 1 + CountTiles(1 + words / 2 * (width + 1), width);
    return word == Word::kFloat ? 0 : offset ? 2 : 1;
  }
};

/// The fastest that is exact for this conv's weights, whatever its map holds.
IntegerPlan PlanIntegers(const Node& conv, const Cpu& cpu);

/// Returns the address of the panels, which are ordered by group. A panel has a row of `width`
/// words for each word of depth, which runs over taps and then channels. What the filter lacks is
/// 0.
Dim PlaceIntegerFilter(const Code& code, const IntegerPlan& plan, int64_t width);

}  // namespace detfuse::cpu
