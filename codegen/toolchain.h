// How a back end's source becomes a binary.
#pragma once

#include <functional>

#include "runtime/plan.h"

namespace detfuse {

/// Whether to give up. It is safe on several threads at once, and stays true once it is.
using Cancelled = std::function<bool()>;

struct Toolchain {
  int arch = 0;  // As in `Plan`.
  /// Why nothing can be compiled, if so. Only prebuilt kernels are used then.
  Status compiler;
  int compiler_version = 0;  // As in `Plan`.
  /// With a module's source, everything that decides its binary.
  std::string identity;
  /// Fills in a module from its source. Safe on several threads at once. Once cancelled, it
  /// ends early and may leave anything in the module.
  std::function<Status(Module&, const Cancelled&)> compile;
};

}  // namespace detfuse
