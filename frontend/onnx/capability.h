// Imports a whole model on trial, to learn what a plan could do and the type of each tensor.
#pragma once

#include "frontend/onnx/importer.h"
#include "passes/analysis/levels.h"

namespace detfuse {

/// Why each of some nodes stays with the host.
using Reasons = std::map<const onnx::NodeProto*, std::string>;

inline constexpr char kUntyped[] = "nothing tells the rank and type of ";

/// What runs the nodes that are left.
enum class Host { kAny, kOnnxRuntimeOnCpu, kOnnxRuntimeOnGpu };

struct DivisionOptions {
  std::vector<std::string> exclude = {};  // Patterns of nodes' names.
  bool greedy = false;                    // Whether to take even what would be no faster.
  Host host = Host::kAny;
};

/// Imports a node, and gives what that made if it succeeds.
std::optional<Nodes> TryNode(Importer& importer, const onnx::NodeProto& node);

/// Adds the nodes whose names match. A pattern that matches none is an error.
Status Exclude(const Cut& cut, const std::vector<std::string>& patterns, Reasons& barred);

class Survey {
 public:
  struct Finding {
    Role role = Role::kHost;
    std::string reason;                  // If it is the host's.
    bool gives_sizes = false;            // Whether its result follows from constants and shapes.
    int64_t work = 0;                    // Multiply-adds, or the most if only a run can tell.
    std::vector<Condition> guards = {};  // Under which the host's result has the type inferred.
  };

  /// Adds to `barred` each node that picks rows which are not put back.
  Survey(const OnnxFile& file, const LoadOptions& options, const Cut& cut, Reasons& barred,
         const DivisionOptions& division);

  const std::vector<Finding>& findings() const { return findings_; }  // For each node of the cut.
  InferredTensors Infer(const std::vector<std::string>& names) { return importer_->Infer(names); }

 private:
  Finding Examine(const onnx::NodeProto& node, const Reasons& barred, Requirements& guards);
  Status CheckSpeed(const onnx::NodeProto& node, const Nodes& made);

  const DivisionOptions& division_;
  Reasons foreign_;                    // The host's results of these may have other shapes.
  std::set<std::string> dequantised_;  // Tensors.
  std::unique_ptr<Importer> importer_;
  std::vector<Finding> findings_;
};

}  // namespace detfuse
