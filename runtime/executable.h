// How every host runs a plan, on any device. `cuda/` and `cpu/` implement it.
#pragma once

#include "base/stopwatch.h"
#include "runtime/bind.h"
#include "runtime/workspace_pool.h"

namespace detfuse {

class Execution;

/// Does some work or, on a GPU, queues it.
using Work = std::function<Status()>;

/// The milliseconds that it takes by the host's clock.
inline StatusOr<double> TimeOnHost(const Work& work) {
  const Stopwatch stopwatch;
  RETURN_IF_ERROR(work());
  return stopwatch.Milliseconds();
}

/// Stands around each step that is not empty, and calls `run` for it.
using StepHook = std::function<Status(Execution& execution, const Step& step,
                                      const Bindings& bindings, const Work& run)>;

/// A host's threads. It calls `work(job)` on up to `threads` of them, and waits for those calls.
using Team = std::function<void(void (*work)(void* job), void* job, int threads)>;

/// Owns what changes from run to run. Each run borrows its workspace from a pool. Use it from one
/// thread at a time. Where a function has a default, that is for a device in the host's memory.
class Execution {
 public:
  struct Options {
    /// One exact allocation for each buffer, so that a memory checker sees every overrun. On the
    /// CPU each starts as NaN and ends at a page that faults.
    bool separate_buffers = false;
    /// With one, the steps are launched one by one.
    StepHook around_step = nullptr;

    // For the CPU.
    int threads = 0;  // One for each usable core.
    Team team = nullptr;

    // For a GPU. The allocator takes the driver's place, and its memory has a pool of its own.
    void* stream = nullptr;
    std::function<StatusOr<std::shared_ptr<std::byte>>(int64_t bytes)> allocate = nullptr;
  };

  explicit Execution(Options options) : options_(std::move(options)) {}
  virtual ~Execution() = default;
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  /// Does now what the first run would otherwise wait for.
  virtual Status WarmUp() { return {}; }

  /// Runs on tensors in the device's memory. A GPU only queues the work.
  virtual Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) = 0;
  /// Runs on host tensors, and returns with the results.
  virtual Status RunOnHost(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
    return Run(inputs, outputs);
  }

  /// The true shapes of the last run's results, which lie in the leading corners of its outputs.
  /// Waits for that run, and tells what a GPU found wrong with the data.
  virtual StatusOr<std::vector<Ints>> ResultShapes() const = 0;
  /// The boxes of the last run that were not finite or named no image. Waits for that run.
  virtual StatusOr<int64_t> InvalidBoxes() const = 0;
  /// The variant that each step took in the last run.
  const std::vector<Choice>& choices() const { return bound_.choices; }

  /// Later runs use this memory or, if it is null, the pool's.
  void set_workspace(const CallersWorkspace& workspace) { callers_workspace_ = workspace; }
  void set_stream(void* stream) { options_.stream = stream; }

  /// The tensors in the device's memory, or in the host's, with the same strides.
  virtual StatusOr<std::vector<Tensor>> Upload(const std::vector<Tensor>& host) const {
    return host;
  }
  virtual StatusOr<Tensor> Download(const Tensor& tensor) const { return tensor; }

  /// The milliseconds that `work` takes, which it may repeat. If `cold`, a GPU's L2 is emptied
  /// first.
  virtual StatusOr<double> Time(const Work& work, bool /*cold*/) { return TimeOnHost(work); }
  /// What does the work: "2 threads", or a GPU's name.
  virtual std::string Describe() const = 0;

 protected:
  Options options_;
  CallersWorkspace callers_workspace_;
  BoundPlan bound_;
};

/// A plan whose kernels and weights are on a device. Any number of executions, on any threads, may
/// share one.
class Executable : public std::enable_shared_from_this<Executable> {
 public:
  Executable(Plan plan, WorkspacePool::Key place)
      : plan_(std::move(plan)), workspaces_(std::move(place)) {}
  virtual ~Executable() = default;

  const Plan& plan() const { return plan_; }
  /// The pool of the host, or of its GPU's context.
  WorkspacePool& workspaces() const { return workspaces_; }
  /// The ordinal of its GPU, if it is on one.
  virtual std::optional<int> gpu_ordinal() const { return std::nullopt; }

  /// The execution keeps this alive.
  virtual std::unique_ptr<Execution> Start(Execution::Options options) const = 0;

 protected:
  /// Those of every variant.
  std::vector<const Launch*> launches() const {
    std::vector<const Launch*> all;
    for (const Step& step : plan_.steps) {
      for (const Variant& variant : step.variants) {
        for (const Launch& launch : variant.launches) all.push_back(&launch);
      }
    }
    return all;
  }

 private:
  const Plan plan_;
  mutable WorkspacePool workspaces_;
};

}  // namespace detfuse
