// What `--dump-dir` writes.
#pragma once

#include "ir/weights.h"
#include "runtime/file.h"
#include "runtime/plan.h"

namespace detfuse {

/// Collects the IR after each pass and each kernel's source. With no folder it does nothing.
class Dump {
 public:
  explicit Dump(Path folder) : folder_(std::move(folder)) {}

  void AddGraph(const std::string& stage, const Graph& graph);
  void AddSources(const Plan& plan);
  Status Write();

 private:
  Path folder_;
  Files files_;
  WeightFile weights_{"weights.safetensors"};
};

}  // namespace detfuse
