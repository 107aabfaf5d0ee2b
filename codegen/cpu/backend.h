// The CPU back end.
#pragma once

#include "codegen/backend.h"
#include "passes/analysis/options.h"
#include "runtime/cpu/execution.h"

namespace detfuse::cpu {

/// From the narrowest up. The first serves any CPU, Arm's included.
inline constexpr std::string_view kIsaNames[] = {"portable", "avx2", "avx512"};

/// The widest instruction set that this machine has, up to `cap`.
Cpu HostCpu(std::string_view cap = "avx512");

/// Why there is no LLVM, if so. It is `libdetfuse_llvm.so` beside the program, or `$DETFUSE_LLVM`.
Status FindLlvm();

/// `with_assembly` also fills in each module's assembly, which doubles the time to compile.
StatusOr<Backend> MakeBackend(const Cpu& cpu, bool with_assembly);

/// The plan's modules must have been built.
StatusOr<std::shared_ptr<const LinkedPlan>> Link(Plan plan);

}  // namespace detfuse::cpu
