// What the CPU's kernels know of the processor.
#pragma once

#include <string_view>

namespace detfuse {

/// An instruction set.
struct Cpu {
  std::string_view isa;
  int lanes;      // Floats in a vector register.
  int registers;  // Of those.
};

}  // namespace detfuse
