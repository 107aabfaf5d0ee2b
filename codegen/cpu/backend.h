// The CPU back end.
#pragma once

#include "codegen/build.h"
#include "codegen/cpu/llvm/interface.h"
#include "passes/analysis/target.h"

namespace detfuse {

/// An instruction set.
struct Cpu {
  std::string_view isa;
  int lanes;                         // Floats in a vector register.
  int registers;                     // Of those.
  std::string_view processor = {};   // As LLVM names one that has just these features.
  std::string_view extensions = {};  // What it has beside them, as in `+avx512vnni,+avx512vbmi`.
};

namespace cpu {

/// From the narrowest up. The first serves any CPU, Arm's included.
inline constexpr std::string_view kIsaNames[] = {"portable", "avx2", "avx512"};

/// These differ from the two wider ones only in how they multiply 8-bit integers: `avx2` never
/// uses VNNI, and `avx512` does where the machine has it.
inline constexpr std::string_view kAvx2Vnni = "avx2-vnni", kAvx512NoVnni = "avx512-no-vnni";
inline constexpr std::string_view kAllIsaNames[] = {kIsaNames[0], kIsaNames[1], kAvx2Vnni,
                                                    kAvx512NoVnni, kIsaNames[2]};

inline bool HasVnni(const Cpu& cpu) {
  return cpu.extensions.find("vnni") != std::string_view::npos;
}

/// The widest instruction set that this machine has, up to `cap`.
Cpu HostCpu(std::string_view cap = "avx512");

Target MakeTarget(const Cpu& cpu);

/// Opens `libdetfuse_llvm.so` beside the program, or the library in `$DETFUSE_LLVM`.
StatusOr<const Llvm*> FindLlvm();

/// `with_assembly` also fills in each module's assembly, which doubles the time to compile.
StatusOr<Toolchain> MakeToolchain(const Cpu& cpu, bool with_assembly);

}  // namespace cpu
}  // namespace detfuse
