// The instruction sets that kernels are compiled for, and which of them this machine has.
#pragma once

#include "runtime/plan.h"

namespace detfuse {

/// An instruction set.
struct Cpu {
  std::string_view isa;
  int lanes;                        // Floats in a vector register.
  int registers;                    // Of those.
  std::string_view machine;         // The first word of LLVM's triple.
  std::string_view processor;       // As LLVM names one that has just these features.
  std::string_view extension = {};  // VNNI, which only integer convs use.

  bool has_vnni() const { return !extension.empty(); }
};

/// Each machine's go from the slowest up.
inline constexpr Cpu kCpus[] = {{"aarch64", 4, 32, "aarch64", "generic"},
                                {"portable", 4, 16, "x86_64", "x86-64"},
                                {"avx2", 8, 16, "x86_64", "x86-64-v3"},
                                {"avx2-vnni", 8, 16, "x86_64", "x86-64-v3", "+avxvnni"},
                                {"avx512-no-vnni", 16, 32, "x86_64", "x86-64-v4"},
                                {"avx512", 16, 32, "x86_64", "x86-64-v4", "+avx512vnni"}};

/// Null if there is none of that name.
const Cpu* FindCpu(std::string_view isa);
inline std::string IsaNames() { return Join(kCpus, ", ", &Cpu::isa); }

/// The fastest that this machine has, up to `cap` if that is given. The cap never excludes the
/// slowest.
const Cpu& HostCpu(const Cpu* cap = nullptr);

/// The one that `$DETFUSE_ISA` names, or null.
StatusOr<const Cpu*> CapOfEnvironment();

/// The fastest of the plans that runs on this machine, up to `cap`. The error says what to build.
StatusOr<const Plan*> ChooseCpuPlan(const std::vector<Plan>& plans, const Cpu* cap);

}  // namespace detfuse
