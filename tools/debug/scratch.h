#pragma once

#include <cstring>
#include <memory>

#include "base/file.h"

namespace detfuse {

/// A fresh folder, which goes with the last copy of this.
using ScratchFolder = std::shared_ptr<const Path>;

inline StatusOr<ScratchFolder> CreateScratchFolder() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "detfuse-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    return UnavailableError("cannot create ", name, ": ", std::strerror(errno));
  return ScratchFolder(new Path(name), [](const Path* made) {
    std::error_code ignored;
    std::filesystem::remove_all(*made, ignored);
    delete made;
  });
}

}  // namespace detfuse
