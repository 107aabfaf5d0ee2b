// Runs a loaded plan on one stream.
#pragma once

#include <memory>
#include <vector>

#include "runtime/bind.h"
#include "runtime/launch_graph.h"

namespace detfuse {

/// Owns what changes from run to run: the workspace, the CUDA graph and the count of invalid boxes.
/// Use it from one thread at a time.
class Execution {
 public:
  struct Options {
    cu::Stream stream = nullptr;
    /// One exact allocation for each buffer, so that a memory checker sees every overrun.
    bool separate_buffers = false;
  };

  Execution(std::shared_ptr<const LoadedPlan> loaded, const Options& options)
      : loaded_(std::move(loaded)), options_(options), graph_(loaded_->gpu()) {}
  /// Waits for queued runs, which still use the workspace.
  ~Execution();
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  /// Queues the plan on device tensors: as one graph or, under the caller's capture, kernel by
  /// kernel. Allocates and waits only when the workspace must grow or a kernel must be checked.
  Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// Stages host tensors with their strides and misalignment, runs, and waits for the results.
  Status RunOnHost(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// The boxes of the last run that were not finite or named no image. Waits for that run.
  StatusOr<int64_t> InvalidBoxes() const;

  /// The variant that each step took in the last run.
  const std::vector<Choice>& choices() const { return choices_; }
  const LoadedPlan& loaded() const { return *loaded_; }
  cu::Stream stream() const { return options_.stream; }

 private:
  Status Prepare(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                 bool capturing);
  Status PlaceBuffers(BoundPlan& bound);

  std::shared_ptr<const LoadedPlan> loaded_;
  Options options_;
  std::vector<DeviceMemory> memory_;  // The workspace, or each buffer.
  int64_t workspace_bytes_ = 0;
  DeviceMemory invalid_boxes_;
  std::vector<Choice> choices_;
  std::vector<KernelCall> calls_;
  Ints prepared_for_;  // The tensors that those two suit, spelled out. Empty for none.
  LaunchGraph graph_;
};

/// Device copies of host tensors, queued on `stream`.
StatusOr<std::vector<Tensor>> Stage(const Gpu& gpu, const std::vector<Tensor>& host,
                                    cu::Stream stream);

}  // namespace detfuse
