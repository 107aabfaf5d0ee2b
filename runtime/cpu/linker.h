// What brings generated kernels into this process. The runtime has none of its own.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace detfuse {

struct ObjectFile {
  std::string_view bytes, entry;
  void* address = nullptr;  // Of the entry. The linker fills it in.
};

/// The objects stay while `code` lives. Returns why it failed, or nothing.
using Linker = std::string (*)(std::vector<ObjectFile>& objects, std::shared_ptr<void>& code);

}  // namespace detfuse
