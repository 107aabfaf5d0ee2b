// Runs a loaded plan on one stream.
#pragma once

#include <memory>
#include <vector>

#include "runtime/bind.h"
#include "runtime/cuda/launch_graph.h"

namespace detfuse {

/// Owns what changes from run to run: the CUDA graph and the count of invalid boxes. Each run
/// borrows its workspace from a pool, and a captured one keeps it. Use it from one thread at a
/// time.
class Execution {
 public:
  struct Options {
    cu::Stream stream = nullptr;
    /// One exact allocation for each buffer, so that a memory checker sees every overrun.
    bool separate_buffers = false;
    /// In place of the driver's, for the workspace and the count. Their pool is then private.
    std::function<StatusOr<DeviceMemory>(int64_t bytes)> allocate = nullptr;
    /// With one, steps are launched one by one, and not as a graph.
    StepHook around_step = nullptr;
  };

  Execution(std::shared_ptr<const LoadedPlan> loaded, const Options& options)
      : loaded_(std::move(loaded)),
        options_(options),
        graph_(loaded_->gpu()),
        last_run_(loaded_->gpu()) {
    if (options.allocate) private_pool_.emplace(WorkspacePool::Key(this, nullptr));
  }
  /// Waits for queued runs, which still use the workspace. A capture of the stream goes on.
  ~Execution();
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  /// Queues the plan on device tensors: as one graph or, under the caller's capture, kernel by
  /// kernel. It waits only to check a kernel, or if the driver does so as the pool shrinks.
  Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// Later runs use this memory or, if it is null, the pool's.
  void Lend(const LentWorkspace& workspace) { lent_ = workspace; }

  void set_stream(cu::Stream stream) { options_.stream = stream; }

  /// Allocates and clears the count of invalid boxes now, and not in the first run.
  Status ReserveCounter();

  /// Holds the checks of unproven kernels now, at typical sizes, so that no run need wait for one.
  void CheckAhead();

  /// Stages host tensors with their strides and misalignment, runs, and waits for the results.
  Status RunOnHost(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// The boxes of the last run that were not finite or named no image. Waits for that run.
  StatusOr<int64_t> InvalidBoxes() const;

  /// The variant that each step took in the last run.
  const std::vector<Choice>& choices() const { return bound_.choices; }
  const LoadedPlan& loaded() const { return *loaded_; }

 private:
  WorkspacePool& pool() { return private_pool_ ? *private_pool_ : loaded_->workspaces(); }
  StatusOr<cu::Address> FindWorkspace(bool capturing, WorkspacePool::Loan& loan);
  Status Return(WorkspacePool::Loan loan);
  Status Prepare(cu::Address workspace);
  Status Launch(bool capturing);
  Status RunStepByStep() const;
  Status PlaceBuffers(cu::Address workspace);
  StatusOr<DeviceMemory> Allocate(int64_t bytes) const;
  Status ClearCounter() const;
  StatusOr<bool> IsCapturing() const;
  Status CanWait(std::string_view what) const;
  Objection Objector(bool capturing) const;

  std::shared_ptr<const LoadedPlan> loaded_;
  Options options_;
  std::optional<WorkspacePool> private_pool_;
  std::vector<WorkspacePool::Loan> captured_;  // The caller's graphs use them. From the smallest.
  std::vector<DeviceMemory> separate_;
  LentWorkspace lent_;
  DeviceMemory invalid_boxes_;
  BoundPlan bound_;
  Workspace layout_;
  std::vector<KernelCall> calls_;
  Ints prepared_for_;  // The tensors that those three suit, spelled out. Empty for none.
  cu::Address prepared_workspace_ = 0;
  LaunchGraph graph_;
  StreamMark last_run_;  // Outside a capture. It is last, so that it waits before anything goes.
};

/// Device copies of host tensors, queued on `stream`.
StatusOr<std::vector<Tensor>> Stage(const Gpu& gpu, const std::vector<Tensor>& host,
                                    cu::Stream stream);

}  // namespace detfuse
