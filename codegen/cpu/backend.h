// The CPU back end.
#pragma once

#include "codegen/build.h"
#include "codegen/cpu/llvm/interface.h"
#include "passes/analysis/target.h"
#include "runtime/cpu/isa.h"

namespace detfuse::cpu {

Target MakeTarget(const Cpu& cpu);

/// Opens `libdetfuse_llvm.so` beside the program, or the library in `$DETFUSE_LLVM`.
StatusOr<const Llvm*> FindLlvm();

/// `with_assembly` also fills in each module's assembly, which doubles the time to compile.
StatusOr<Toolchain> MakeToolchain(const Cpu& cpu, bool with_assembly);

}  // namespace detfuse::cpu
