// A plan whose kernels and weights are on a GPU.
#pragma once

#include <memory>
#include <vector>

#include "runtime/cuda/validation.h"
#include "runtime/workspace_pool.h"

namespace detfuse {

/// Any number of executions on any threads may share one.
class LoadedPlan {
 public:
  /// Loads every variant, so that a run loads nothing. The weights go by `stream`, which it waits
  /// for.
  static StatusOr<std::shared_ptr<const LoadedPlan>> Load(std::shared_ptr<Gpu> gpu, Plan plan,
                                                          Probation::Options checks = {},
                                                          cu::Stream stream = nullptr);
  ~LoadedPlan();
  LoadedPlan(const LoadedPlan&) = delete;
  LoadedPlan& operator=(const LoadedPlan&) = delete;

  const Plan& plan() const { return plan_; }
  const Gpu& gpu() const { return *gpu_; }
  cu::Address constants() const { return AddressOf(constants_.get()); }
  /// `launch` is one of the plan's own.
  cu::Function function(const Launch& launch) const { return functions_.at(&launch); }
  Probation& probation() const { return probation_; }
  /// The pool of its context.
  WorkspacePool& workspaces() const { return workspaces_; }

 private:
  LoadedPlan(std::shared_ptr<Gpu> gpu, Plan plan, Probation::Options checks)
      : gpu_(std::move(gpu)),
        plan_(std::move(plan)),
        probation_(std::move(checks)),
        workspaces_({reinterpret_cast<const void*>(gpu_->driver().cuInit), gpu_->context()}) {}
  Status LoadModule(const Module& module);
  Status LoadFunction(const Launch& launch);
  Status UploadConstants(cu::Stream stream);

  std::shared_ptr<Gpu> gpu_;
  Plan plan_;
  mutable Probation probation_;
  mutable WorkspacePool workspaces_;
  DeviceMemory constants_;
  std::vector<cu::Module> modules_;
  std::unordered_map<const Launch*, cu::Function> functions_;
};

}  // namespace detfuse
