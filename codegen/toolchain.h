// What differs between the targets: how a schedule becomes kernels, and source a binary.
#pragma once

#include <functional>

#include "codegen/prebuilt.h"
#include "passes/analysis/context.h"
#include "passes/analysis/schedule.h"

namespace detfuse {

/// Whether to give up. It is safe on several threads at once, and stays true once it is.
using Cancelled = std::function<bool()>;

/// The memory that a kernel may ask of its plan. Each returns an address.
struct Provider {
  std::function<Dim(const Dim& floats)> scratch;
  /// `fill(address, threads)` writes them as the plan is made, once for each `owner`.
  using Fill = std::function<void(std::byte*, int)>;
  std::function<Dim(const Node& owner, int64_t floats, Fill fill)> constants;
};

/// One of several ways to compute a conv.
struct Candidate {
  std::string name;
  double microseconds = 0;  // By the cost model, which only ranks them.
  bool unproven = false;    // As in `Variant`.
  std::function<std::vector<Kernel>(const Provider&)> generate;
};

/// What candidates are wanted for. They refer to its schedules.
struct Problem {
  const Schedule& schedule;
  const Schedule* chained;  // A 1x1 conv on a result of the first, for the same kernel.
  const Bindings& typical;  // The sizes that the cost model assumes.
  const Choices& choices;
  std::vector<Refusal>& refusals;
};

struct Backend {
  int arch = 0;       // As in `Plan`.
  int cpu_lanes = 0;  // As in `LaneLimits`.
  std::function<std::vector<Kernel>(const Schedule&, const Provider&)> generate;
  /// Where this gives any, one of them takes the place of `generate`.
  std::function<std::vector<Candidate>(const Problem&)> propose = nullptr;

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
