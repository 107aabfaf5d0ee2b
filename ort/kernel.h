// Runs one compiled part as a node of ONNX Runtime's graph.
#pragma once

#include <atomic>
#include <detfuse/detfuse.hpp>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "ort/call.h"
#include "ort/fallback.h"

namespace detfuse::ort {

class Kernel : public OrtNodeComputeInfo {
 public:
  /// `guard` is the part's from `detfuse_division_guard`, and `model` has its nodes. It loads the
  /// plan, so that a failure is known before any claim.
  Kernel(std::string title, Plan plan, Plan guard, const std::vector<Ort::ConstNode>& nodes,
         std::string model, const Site& site);
  ~Kernel();

  const Plan& plan() const { return plan_; }

  /// Finds the ports among the fused node's tensors, of which those named are stored channels-last.
  void Attach(Ort::ConstNode fused, const std::set<std::string>& channels_last);

 private:
  struct Weight {
    std::vector<int64_t> shape;
    std::string bytes;
  };
  struct Runner;

  std::unique_ptr<Runner> Take(void* stream);
  std::string ReplacedWeight(Call& call);
  std::string ExtremeInput(const Call& call) const;
  Ort::Session* FallbackSession(Call& call);
  std::string RunPlan(Call& call, Runner& runner, Tensors& inputs);
  void RunFallback(Call& call, const std::string& reason);
  void Run(Ort::KernelContext context);

  const std::string title_;
  const Plan plan_, guard_;
  const Site& site_;
  const std::string model_;  // Its nodes, without the constants.
  std::once_flag fallback_opened_;
  std::optional<Fallback> fallback_;
  std::map<std::string, Weight> weights_;    // Those in the plan that a run may replace.
  std::map<std::string, size_t> constants_;  // The hashes of the others.
  std::once_flag constants_seen_;
  std::string replaced_;  // Which of those differs, in words.
  bool pools_boxes_ = false, compares_ = false, selects_ = false;
  std::map<std::string, Slot> operands_;  // The fused node's inputs.
  std::vector<Slot> inputs_, outputs_;    // The plan's.
  std::vector<bool> bounded_;             // Whether only a run tells each output's shape.
  std::atomic_flag told_;
  RunClock::Hand hand_;
  std::mutex mutex_;
  // By the stream on which each last ran. Null for one that never has.
  std::multimap<std::optional<void*>, std::unique_ptr<Runner>> idle_;
};

}  // namespace detfuse::ort
