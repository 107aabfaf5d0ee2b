// Which values kernels may hold in 16 bits.
#pragma once

#include "ops/ops.h"
#include "passes/analysis/choices.h"
#include "passes/analysis/ranges.h"

namespace detfuse {

struct Narrowing {
  /// The maps that anchors read, less those that are out of range, that the user keeps in fp32, or
  /// that boxes, offsets or outputs need in full. The steps that lead to a map mostly stay in
  /// registers, where narrowing would cost range and two conversions each.
  NodeSet values;
  /// The anchors that must read fp32: those that are kept, or that read such a value.
  NodeSet wide_anchors;
};

/// With `native_edges`, 4-D inputs and outputs are among the values.
Narrowing FindNarrowing(const Graph& graph, const Choices& choices, bool native_edges);

}  // namespace detfuse
