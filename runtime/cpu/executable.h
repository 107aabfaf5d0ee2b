// A plan whose kernels are in this process.
#pragma once

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/linker.h"
#include "runtime/executable.h"

namespace detfuse {

class CpuExecutable final : public Executable {
 public:
  /// The plan's modules must have been built.
  static StatusOr<std::shared_ptr<const CpuExecutable>> Load(Plan plan, Linker linker);

  std::unique_ptr<Execution> Start(Execution::Options options) const override;

  /// `launch` is one of the plan's own.
  HostKernel kernel(const Launch& launch) const { return kernels_.at(&launch); }

 private:
  explicit CpuExecutable(Plan plan) : Executable(std::move(plan), {}) {}

  std::unordered_map<const Launch*, HostKernel> kernels_;
  std::shared_ptr<void> code_;  // Keeps them alive.
};

}  // namespace detfuse
