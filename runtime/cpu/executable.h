// A plan whose kernels are in this process.
#pragma once

#include "runtime/cpu/program.h"
#include "runtime/executable.h"

namespace detfuse {

class CpuExecutable final : public Executable {
 public:
  /// The plan's modules must have been built. It keeps only their names.
  static StatusOr<std::shared_ptr<const CpuExecutable>> Load(Plan plan);

  /// An artifact calls these by name, so the arguments of each are part of its format.
  static const HostKernels& HandWrittenKernels();

  std::unique_ptr<Execution> Start(Execution::Options options) const override;

  const HostProgram& program() const { return program_; }

 private:
  CpuExecutable(Plan plan, HostProgram program, HostMemory code)
      : Executable(std::move(plan), {}), program_(std::move(program)), code_(std::move(code)) {}

  const HostProgram program_;
  const HostMemory code_;
};

}  // namespace detfuse
