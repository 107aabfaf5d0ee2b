// How much a kernel computes and moves.
#pragma once

#include "ir/graph.h"
#include "runtime/plan.h"

namespace detfuse {

/// Of the ops as they are defined, whatever the kernel saves. A multiply and an add are two.
struct StepWork {
  double flops = 0, integer_flops = 0;  // The second are among the first.
  double bytes = 0;                     // Each tensor counts once.
};

StepWork WorkOf(const Graph& fused, const Step& step, const Bindings& bindings);

}  // namespace detfuse
