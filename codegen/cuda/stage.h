// Prints a prologue or an epilogue: the loads, arithmetic and stores for one run.
#pragma once

#include "codegen/cuda/arguments.h"

namespace detfuse {

/// A call that moves `count` elements between `array` and the run at `i` along `axis`.
std::string PrintTransfer(Arguments& arguments, const Access& access, int axis, int run,
                          bool writes, std::string_view array);

/// The function `name(a, i, count, run)`, for runs of at most `run` elements. A prologue leaves its
/// last value in `run`. Any other stage of a kernel with an anchor takes its first from there.
std::string PrintStage(Arguments& arguments, const Schedule& schedule, const Stage& stage, int run,
                       std::string_view name);

}  // namespace detfuse
