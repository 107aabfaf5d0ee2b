// Turns one group into the variants of a step: the fastest kernel under its guard and, if it has a
// guard, a way that needs none.
#pragma once

#include "ops/prebuilt.h"
#include "passes/views.h"

namespace detfuse {

struct Target {
  int arch = 80;
  /// Why nothing can be compiled, if so. Only prebuilt kernels are used then.
  Status compiler;
};

/// Collects the modules of a plan. Kernels with the same source share one.
class ModuleSet {
 public:
  /// The kernel's launch, with its module's position filled in.
  Launch Add(Kernel kernel, const std::string& step);
  std::vector<Module> Take() && { return std::move(modules_); }

 private:
  std::vector<Module> modules_;
  absl::flat_hash_map<std::string, int> by_source_, named_after_;
};

/// Fills in the variants and lanes of `step`. Adds scratch buffers to `storage`.
Status AddVariants(const std::vector<const Node*>& group, const Target& target, Storage& storage,
                   ModuleSet& modules, Step& step);

}  // namespace detfuse
