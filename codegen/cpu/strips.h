// Which convs run down strips, which of them share a kernel, and how wide the strips are.
#pragma once

#include "codegen/cpu/ring.h"

namespace detfuse::cpu {

/// More weights repay the copy of a packed conv.
inline constexpr int64_t kMostStripWeights = 40 << 10;

/// Whether a dense conv by itself is faster in strips than packed.
bool SuitsStrips(const Node& conv, const Cpu& cpu);

/// Whether one kernel can compute these stages, and is the faster for it.
bool ChainPays(std::span<const Schedule> stages, const Cpu& cpu);

struct Strips {
  Ints columns;                                  // The most of each stage's result.
  std::vector<std::optional<RingLayout>> rings;  // Of each one's map, unless it is read in place.
  int64_t pass;                                  // The last stage's columns are a multiple of this.
  int64_t band;                                  // Its rows in a work item.
  int64_t floats = 0;                            // In all the rings.
};

Strips PlanStrips(std::span<const Schedule> stages, const Cpu& cpu);

}  // namespace detfuse::cpu
