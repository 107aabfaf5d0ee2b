// Runs one compiled part as a node of ONNX Runtime's graph.
#pragma once

#include <atomic>
#include <detfuse/detfuse.hpp>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "ort/fallback.h"
#include "ort/gpu_memory.h"

namespace detfuse::ort {

/// What the kernels of one session share.
struct Site {
  std::optional<int> gpu;  // An ordinal.
  GpuMemory& memory;
  int threads;
  Ort::SessionOptions options;
  const OrtLogger* logger;

  void Log(OrtLoggingLevel level, const std::string& message) const;
};

class Kernel : public OrtNodeComputeInfo {
 public:
  /// `guard` is the part's from `detfuse_division_guard`, and `model` has its nodes. It loads the
  /// plan, so that a failure is known before any claim.
  Kernel(std::string title, Plan plan, Plan guard, const std::vector<Ort::ConstNode>& nodes,
         std::string model, const Site& site);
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
  struct Weight {
    std::vector<int64_t> shape;
    std::string bytes;
  };
  struct Runner;
  class Call;

  std::unique_ptr<Runner> Take(void* stream);
  std::string ReplacedWeight(Call& call);
  std::string Objection(const Call& call) const;
  void RunPlan(Call& call, Runner& runner, Tensors& inputs);
  void RunFallback(Call& call, const std::string& reason);
  void Run(Ort::KernelContext context);

  const std::string title_;
  const Plan plan_, guard_;
  const Site& site_;
  Fallback fallback_;
  std::map<std::string, Weight> weights_;    // Those in the plan that a run may replace.
  std::map<std::string, size_t> constants_;  // The hashes of the others.
  std::once_flag constants_seen_;
  std::string replaced_;  // Which of those differs, in words.
  bool pools_boxes_ = false, compares_ = false;
  std::map<std::string, Slot> operands_;  // The fused node's inputs.
  std::vector<Slot> inputs_, outputs_;    // The plan's.
  std::atomic_flag told_;
  RunClock::Hand hand_;
  std::mutex mutex_;
  // By the stream on which each last ran. Null for one that never has.
  std::multimap<std::optional<void*>, std::unique_ptr<Runner>> idle_;
};

}  // namespace detfuse::ort
