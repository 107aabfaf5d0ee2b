// A plan whose kernels and weights are on a GPU.
#pragma once

#include "runtime/cuda/validation.h"
#include "runtime/executable.h"

namespace detfuse {

/// The newest plan whose cubins run on this architecture or, failing that, whose PTX does.
/// The error says what to build. `gpu` describes the GPU for it.
StatusOr<const Plan*> ChoosePlan(const std::vector<Plan>& plans, int arch, const std::string& gpu);

/// Whether a host that leaves the device open takes the CPU. Plans for both run on a GPU if the
/// first one here has a plan, and otherwise `remark` hears why not.
bool PrefersCpu(const std::vector<Plan>& plans,
                const std::function<void(const std::string&)>& remark);

class GpuExecutable final : public Executable {
 public:
  /// Loads every variant, so that a run loads nothing. The weights go by `stream`, which it waits
  /// for.
  static StatusOr<std::shared_ptr<const GpuExecutable>> Load(std::shared_ptr<Gpu> gpu, Plan plan,
                                                             Validation::Options validation = {},
                                                             cu::Stream stream = nullptr);
  ~GpuExecutable() override;

  std::optional<int> gpu_ordinal() const override { return gpu_->info().device; }
  std::unique_ptr<Execution> Start(Execution::Options options) const override;

  const Gpu& gpu() const { return *gpu_; }
  cu::Address constants() const { return AddressOf(constants_.get()); }
  /// `launch` is one of the plan's own.
  cu::Function function(const Launch& launch) const { return functions_.at(&launch); }
  Validation& validation() const { return validation_; }

 private:
  GpuExecutable(std::shared_ptr<Gpu> gpu, Plan plan, Validation::Options validation)
      : Executable(std::move(plan),
                   {reinterpret_cast<const void*>(gpu->driver().cuInit), gpu->context()}),
        gpu_(std::move(gpu)),
        validation_(std::move(validation)) {}
  Status LoadModule(const Module& module);
  Status LoadFunction(const Launch& launch);
  Status UploadConstants(cu::Stream stream);

  std::shared_ptr<Gpu> gpu_;
  mutable Validation validation_;
  DeviceMemory constants_;
  std::vector<cu::Module> modules_;
  std::unordered_map<const Launch*, cu::Function> functions_;
};

}  // namespace detfuse
