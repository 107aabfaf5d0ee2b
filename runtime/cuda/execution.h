// Runs a plan on one stream of a GPU.
#pragma once

#include "runtime/cuda/launch_graph.h"
#include "runtime/cuda/stream_mark.h"

namespace detfuse {

/// Owns the CUDA graph and the count of invalid boxes. A captured run keeps its workspace.
class GpuExecution final : public Execution {
 public:
  GpuExecution(const GpuExecutable& executable, Options options)
      : Execution(std::move(options)),
        executable_(executable.shared_from_this(), &executable),
        graph_(gpu()),
        last_run_(gpu()) {
    if (options_.allocate) private_pool_.emplace(WorkspacePool::Key(this, nullptr));
  }
  /// Waits for queued runs, which still use the workspace. A capture of the stream goes on.
  ~GpuExecution() override;

  /// Allocates the count, and validates the unproven kernels at typical sizes.
  Status WarmUp() override;
  /// Queues one graph or, under the caller's capture, kernel after kernel. It waits only to
  /// validate a kernel, or if the driver does so as the pool shrinks.
  Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override;
  /// The device's copies keep the tensors' strides and misalignment.
  Status RunOnHost(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override;
  StatusOr<int64_t> InvalidBoxes() const override;

  StatusOr<std::vector<Tensor>> Upload(const std::vector<Tensor>& host) const override;
  StatusOr<Tensor> Download(const Tensor& tensor) const override;
  /// By CUDA events or, on the simulator, by the host's clock.
  StatusOr<double> Time(const Work& work, bool cold) override;
  std::string Describe() const override { return gpu().info().name; }

 private:
  const Gpu& gpu() const { return executable_->gpu(); }
  cu::Stream stream() const { return static_cast<cu::Stream>(options_.stream); }
  WorkspacePool& pool() { return private_pool_ ? *private_pool_ : executable_->workspaces(); }
  StatusOr<cu::Address> FindWorkspace(bool capturing, WorkspacePool::Loan& loan);
  Status Return(WorkspacePool::Loan loan);
  Status Prepare(cu::Address workspace);
  Status Launch(bool capturing);
  Status RunStepByStep();
  Status PlaceBuffers(cu::Address workspace);
  StatusOr<DeviceMemory> Allocate(int64_t bytes) const;
  Status ReserveCounter();
  Status ClearCounter() const;
  StatusOr<bool> IsCapturing() const;
  Status CanWait(std::string_view what) const;
  Validate Validator(bool capturing) const;

  std::shared_ptr<const GpuExecutable> executable_;
  std::optional<WorkspacePool> private_pool_;
  std::vector<WorkspacePool::Loan> captured_;  // The caller's graphs use them. From the smallest.
  std::vector<DeviceMemory> separate_;
  DeviceMemory invalid_boxes_;
  DeviceMemory filler_;  // Of the L2 cache.
  Workspace layout_;
  std::vector<KernelCall> calls_;
  Ints prepared_for_;  // The tensors that those and `bound_` suit, as numbers. Empty for none.
  cu::Address prepared_workspace_ = 0;
  LaunchGraph graph_;
  StreamMark last_run_;  // Outside a capture. It is last, so that it waits before anything goes.
};

}  // namespace detfuse
