// Compiles the modules of a plan, with a back end's toolchain.
#pragma once

#include <functional>

#include "codegen/cache.h"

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
  /// Whether an entry of the cache that lacks its assembly is compiled again, and replaced.
  bool with_assembly = false;
};

struct BuildReport {
  int compiled = 0;
  int cached = 0;
  Status cache;  // Why the cache could not be written, if it could not. The build goes on.
};

/// Compiles, on `threads` threads, every module that is not prebuilt and is not in the cache.
/// Those that it finishes are cached, even if another fails or it is cancelled.
StatusOr<BuildReport> BuildModules(Plan& plan, const Toolchain& toolchain, const KernelCache& cache,
                                   int threads, const Cancelled& cancelled);

}  // namespace detfuse
