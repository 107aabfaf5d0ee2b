// Turns one group into the variants of a step: the fastest kernel under its guard and, if it has a
// guard, a way that needs none.
#pragma once

#include "codegen/backend.h"

namespace detfuse {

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

/// What the steps of a plan share, and add to.
struct Lowering {
  struct Packed {
    int64_t offset;  // In the constants.
    Provider::Fill fill;
  };
  const Backend& backend;
  Storage storage;
  ModuleSet modules = {};
  NodeMap<Packed> packed = {};
};

/// Fills in the variants and lanes of `step`.
Status AddVariants(const Nodes& group, Lowering& lowering, Step& step);

}  // namespace detfuse
