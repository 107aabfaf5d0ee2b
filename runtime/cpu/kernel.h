// How a CPU kernel is called, whether it is generated or hand-written.
#pragma once

#include "runtime/tensor.h"

namespace detfuse {

/// A CPU kernel does one item. `scratch` is its thread's own, and lasts from item to item. The
/// header at its start is zero before the thread's first item of a launch.
using HostKernel = void (*)(const int64_t* arguments, int64_t item, std::byte* scratch);
inline constexpr int kScratchHeaderBytes = 64;

/// Hand-written kernels, by the entry that a launch names.
using HostKernels = std::map<std::string, HostKernel>;
HostKernels SelectionKernels();
HostKernels MaskKernels();

/// A tensor among a host kernel's arguments.
template <int kRank>
struct HostOperand {
  int64_t address, dtype, stride[kRank];

  /// Calls `visit` with a pointer to its first element.
  decltype(auto) Visit(const auto& visit) const {
    return VisitDType(static_cast<DType>(dtype), [&]<class T>(T) -> decltype(auto) {
      return visit(reinterpret_cast<T*>(address));
    });
  }
  template <class Wide>
  Wide Load(int64_t offset) const {
    return Visit([&](const auto* data) { return CastElement<Wide>(data[offset]); });
  }
};

}  // namespace detfuse
