// Prints a prologue or an epilogue: the loads, arithmetic and stores for one run.
#pragma once

#include "codegen/cuda/arguments.h"

namespace detfuse {

/// A call that moves `count` elements between `array` and the run at `i` along `axis`.
std::string PrintTransfer(Arguments& arguments, const Access& access, int axis, int run,
                          bool writes, std::string_view array);

/// The function `name(a, i, count, run)`, for runs of at most `run` elements. A section that
/// follows an anchor takes its first value from `run`. The value of `kept`, if given, is left
/// there: rounded to its type by a prologue, and otherwise for the caller to round as it packs it.
std::string PrintSection(Arguments& arguments, const Schedule& schedule, const Section& section,
                         int run, std::string_view name, const Node* kept = nullptr);

}  // namespace detfuse
