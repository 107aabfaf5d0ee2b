// Brings generated kernels into this process, without the compiler that made them.
#pragma once

#include <span>
#include <string_view>

#include "base/host_memory.h"

namespace detfuse {

struct ObjectFile {
  std::string_view bytes, entry;
  void* address = nullptr;  // Of the entry. `Link` fills it in.
};

/// Takes position-independent ELF objects that hold code and constants, and that call only the C
/// library. They stay as long as the result.
StatusOr<HostMemory> Link(std::span<ObjectFile> objects);

}  // namespace detfuse
