// Imports a whole model on trial, to learn what a plan could do and the type of each tensor.
#pragma once

#include "frontend/onnx_importer.h"
#include "frontend/stages.h"

namespace detfuse {

/// Why each of some nodes stays with the host.
using Reasons = std::map<const onnx::NodeProto*, std::string>;

inline constexpr char kUntyped[] = "nothing tells the rank and type of ";

/// Adds the nodes whose names match. A pattern that matches none is an error.
Status Exclude(const Cut& cut, const std::vector<std::string>& patterns, Reasons& barred);

class Survey {
 public:
  struct Finding {
    Role role = Role::kHost;
    std::string reason;        // If it is the host's.
    bool gives_sizes = false;  // Whether its result follows from constants and shapes.
    int64_t work = 0;          // Multiply-adds, or the most if only a run can tell.
  };

  /// Adds to `barred` each node that picks rows which are not put back.
  Survey(const OnnxFile& file, const LoadOptions& options, const Cut& cut, Reasons& barred,
         bool greedy);

  const std::vector<Finding>& findings() const { return findings_; }  // For each node of the cut.
  InferredTensors Infer(const std::vector<std::string>& names) { return importer_->Infer(names); }

 private:
  Finding Examine(const onnx::NodeProto& node, const Reasons& barred, bool greedy);

  std::unique_ptr<Importer> importer_;
  std::vector<Finding> findings_;
};

}  // namespace detfuse
