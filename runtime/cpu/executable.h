// Runs a plan on the CPU.
#pragma once

#include "runtime/bind.h"
#include "runtime/cpu/linker.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/workspace_pool.h"

namespace detfuse {

/// A plan whose kernels are in this process. Immutable, so any number of executions may share one.
struct LinkedPlan {
  Plan plan;
  std::unordered_map<const Launch*, HostKernel> kernels;
  std::shared_ptr<void> code;  // Keeps them alive.
  std::unique_ptr<WorkspacePool> workspaces = std::make_unique<WorkspacePool>();
};

/// The plan's modules must have been built.
StatusOr<std::shared_ptr<const LinkedPlan>> Link(Plan plan, Linker linker);

/// Owns what changes from run to run: the threads and the count of invalid boxes. Each run
/// borrows its memory from the host's pool. Use it from one thread at a time.
class CpuExecution {
 public:
  struct Options {
    int threads = 0;  // One for each usable core.
    /// Each buffer starts as NaN and ends at a page that faults.
    bool separate_buffers = false;
    ThreadPool::Team team = {};
    StepHook around_step = nullptr;
  };

  CpuExecution(std::shared_ptr<const LinkedPlan> linked, const Options& options)
      : linked_(std::move(linked)), options_(options), pool_(options.threads, options.team) {}

  Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// Later runs use this memory or, if it is null, the pool's.
  void Lend(const LentWorkspace& workspace) { lent_ = workspace; }

  /// The boxes of the last run that were not finite or named no image.
  int64_t invalid_boxes() const { return invalid_boxes_; }
  /// The variant that each step took in the last run.
  const std::vector<Choice>& choices() const { return choices_; }
  int threads() const { return pool_.size(); }

 private:
  struct Memory;
  Status Reserve(BoundPlan& bound, int64_t scratch_bytes, Memory& memory) const;

  std::shared_ptr<const LinkedPlan> linked_;
  Options options_;
  ThreadPool pool_;
  LentWorkspace lent_;
  uint32_t invalid_boxes_ = 0;
  std::vector<Choice> choices_;
};

}  // namespace detfuse
