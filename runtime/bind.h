// The host's half of a run: checks a call against a plan and decides what to launch.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "runtime/plan.h"

namespace detfuse {

struct Choice {
  std::optional<int> variant;  // None when the step is empty.
  std::string reason;          // Why the first variant was passed over, if it was.
};

struct BoundPlan {
  Bindings bindings;            // All but the addresses of the plan's own memory.
  std::vector<Choice> choices;  // For each step.
  Ints buffer_bytes;            // For each buffer; 0 for unused scratch.
};

/// Checks the inputs and the plan's requirements.
StatusOr<std::vector<Ints>> OutputShapes(const Plan& plan, const std::vector<Tensor>& inputs);

/// Why an unproven variant whose guard holds may not run, or "".
using Validate = std::function<std::string(const Step&, const Variant&, const Bindings&)>;

/// Also checks the outputs and evaluates the guards. Reads no element of any tensor.
StatusOr<BoundPlan> Bind(const Plan& plan, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& outputs, const Validate& validate = nullptr);

/// The region of one call, in the device's memory.
Tensor Evaluate(const Region& region, const Bindings& bindings);

struct Workspace {
  Ints offsets;  // For each buffer.
  int64_t bytes = 0;
};
Workspace LayOutWorkspace(const Plan& plan, const BoundPlan& bound);

/// The most workspace that a call with inputs of these shapes can need, whatever its strides.
StatusOr<int64_t> WorkspaceBytes(const Plan& plan, const std::vector<Tensor>& inputs);

/// Memory that the caller gives for the workspace.
struct CallersWorkspace {
  std::byte* data = nullptr;
  int64_t bytes = 0;

  Status Holds(int64_t needed) const;
};

/// Host tensors for the results, each in its port's layout.
StatusOr<std::vector<Tensor>> AllocateOutputs(const Plan& plan, const std::vector<Tensor>& inputs);

}  // namespace detfuse
