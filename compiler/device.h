// The GPU that a compilation is for.
#pragma once

#include "compiler/compile.h"
#include "runtime/cuda/gpu.h"

namespace detfuse {

/// `sm_90` is portable, and `sm_90a` is not.
struct Arch {
  int number;
  bool portable;

  bool operator==(const Arch&) const = default;
};

/// Only sm_90a has features that kernels use, so any other `a` or `f` target gets the portable
/// code.
StatusOr<Arch> ParseArch(const std::string& word);

/// `named` or, if that is empty, the tuning file in the cache folder.
Path TuningPath(const Path& named, const CompileOptions& options);

/// `options` for an architecture, with the tuned choices that the file has for `gpu`. Without one,
/// and on the simulator, which can then check those kernels, any GPU of the architecture counts.
StatusOr<CompileOptions> Targeting(CompileOptions options, Arch arch, const GpuInfo* gpu,
                                   const Path& tuning);

}  // namespace detfuse
