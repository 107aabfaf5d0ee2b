// What a `detfuse_plan` holds.
#pragma once

#include <list>

#include "api/c/boundary.h"
#include "base/sources.h"
#include "runtime/cuda/executable.h"

namespace detfuse {

inline std::function<void(const std::string&)> Logger(detfuse_log log) {
  return [log](const std::string& text) {
    if (log.write) log.write(log.user, text.c_str());
  };
}

/// `device` is a `detfuse_device`.
inline bool RunsOnCpu(const std::vector<Plan>& plans, int device, detfuse_log log) {
  return device == DETFUSE_AUTO ? PrefersCpu(plans, Logger(log)) : device == DETFUSE_CPU;
}

}  // namespace detfuse

struct detfuse_plan {
  /// `cache` is the folder whose `checks` hold verdicts, or empty.
  detfuse_plan(std::vector<detfuse::Plan> compiled, bool on_cpu, detfuse_log log,
               const detfuse::Path& cache);

  /// Executions in one context share its kernels and weights, which go with the last of them.
  detfuse::StatusOr<std::shared_ptr<const detfuse::Executable>> LoadOn(
      std::shared_ptr<detfuse::Gpu> gpu, detfuse::cu::Stream stream) const;
  /// A host asks for each output in turn, and mostly for the shapes of its last call.
  detfuse::StatusOr<std::shared_ptr<const std::vector<detfuse::Ints>>> OutputShapes(
      std::vector<detfuse::Tensor> tensors) const;

  const std::vector<detfuse::Plan> plans;
  const bool on_cpu;
  const detfuse::Plan& first;  // Of those for the device. It gives the ports.
  /// If `on_cpu`, the plan for this machine, loaded. A GPU is chosen by each execution.
  const detfuse::StatusOr<std::shared_ptr<const detfuse::Executable>> cpu;
  detfuse::Validation::Options validation;
  std::vector<detfuse_port> inputs, outputs;
  std::vector<std::vector<bool>> bounded;  // For each axis of each output.
  std::string explanation;
  const detfuse::Sources sources = detfuse::Sources::Current();

 private:
  struct Sizes {
    std::vector<detfuse::Tensor> inputs;
    std::vector<detfuse::Ints> outputs;
  };

  std::list<std::string> types_;
  mutable std::mutex mutex_;
  mutable std::map<detfuse::cu::Context, std::weak_ptr<const detfuse::Executable>> loaded_;
  // Nobody waits for this, so a child that is forked while it is held only goes without.
  mutable std::mutex sizes_mutex_;
  mutable std::shared_ptr<const Sizes> sizes_;
};
