// Filters, in the order in which the packed conv reads them.
#pragma once

#include "runtime/cpu/kernel.h"

namespace detfuse::cpu {

/// The results of a transposed conv whose coordinate leaves `phase` when divided by the stride are
/// a plain conv of stride 1, with `taps` taps that start at `first` and are `step` apart.
struct PhaseAxis {
  int64_t first, step, taps, pad, dilation;
};

/// One axis of a filter. A plain conv has one phase.
struct FilterAxis {
  int64_t taps, phases, dilation, pad;

  PhaseAxis Phase(int64_t phase) const;
  /// Every phase is padded to these.
  int64_t MostTaps() const;
};

/// Each item is a panel: for each tap and then each channel, the weights of `width` filters. The
/// panels are ordered by group, then by phase. What the filter lacks is zero.
struct FilterPacking {
  HostOperand<4> filter;
  int64_t to, width, panels, filters, channels;  // The last three are of one group.
  FilterAxis y, x;
};

/// A `HostKernel` whose arguments are a `FilterPacking`.
void PackFilter(const int64_t* arguments, int64_t item, std::byte* scratch);

}  // namespace detfuse::cpu
