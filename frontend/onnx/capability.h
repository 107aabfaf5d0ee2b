// Capability analysis: imports a model's nodes, and tells which of them a plan should run.
#pragma once

#include "frontend/onnx/importer.h"
#include "passes/partition.h"

namespace detfuse {

/// What runs the nodes that are left.
enum class Host { kAny, kOnnxRuntimeOnCpu, kOnnxRuntimeOnGpu };

struct PartitionOptions {
  std::vector<std::string> exclude = {};  // Patterns of nodes' names. Each must match one.
  bool greedy = false;                    // Whether to take even what would be no faster.
  Host host = Host::kAny;
  bool counts = true;  // Whether the host can take an output whose length only the data tells.
};

struct Capability {
  Role role = Role::kHost;
  std::string reason;                  // If it is the host's.
  int64_t work = 0;                    // Multiply-adds, or the most if only a run can tell.
  std::vector<Condition> guards = {};  // Under which the host's result has the type inferred.
};

/// One for each node of the cut. A run may replace the weights in `replaceable`.
StatusOr<std::vector<Capability>> ImportForHost(Importer& importer, const Cut& cut,
                                                const PartitionOptions& options,
                                                const std::map<std::string, int64_t>& replaceable);

}  // namespace detfuse
