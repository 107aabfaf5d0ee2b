// Runs one compiled part as a node of ONNX Runtime's graph.
#pragma once

#include <detfuse/detfuse.hpp>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "ort/gpu_memory.h"

namespace detfuse::ort {

class Kernel : public OrtNodeComputeInfo {
 public:
  /// `gpu` is an ordinal. It loads the plan there, so that a failure is known before any claim.
  Kernel(Plan plan, std::optional<int> gpu, GpuMemory& memory, int threads);
  ~Kernel();
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  const Plan& plan() const { return plan_; }

  /// Finds the ports among the fused node's tensors, of which those named are stored channels-last.
  void Attach(Ort::ConstNode fused, const std::set<std::string>& channels_last);

 private:
  struct Slot {
    size_t index;
    bool channels_last;
  };
  struct Runner;

  std::unique_ptr<Runner> Take(void* stream);
  void Run(Ort::KernelContext context);

  const Plan plan_;
  const std::optional<int> gpu_;
  GpuMemory& memory_;
  const int threads_;
  std::vector<Slot> inputs_, outputs_;
  RunClock::Hand hand_;
  std::mutex mutex_;
  // By the stream on which each last ran. Null for one that never has.
  std::multimap<std::optional<void*>, std::unique_ptr<Runner>> idle_;
};

}  // namespace detfuse::ort
