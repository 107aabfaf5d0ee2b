// Shrinks a case while its fault remains.
#pragma once

#include "tools/debug/fault.h"

namespace detfuse {

struct Reduced {
  Case subject;
  Fault fault;
  int trials = 0;
  Status stopped = {};  // What ended the search early, if anything.
};

/// The fault is that of `--test`, or else whatever the case shows. It is an error if there is none.
/// `progress` hears of each smaller case.
StatusOr<Reduced> Reduce(Case subject, const std::function<void(const Case&)>& progress = nullptr);

}  // namespace detfuse
