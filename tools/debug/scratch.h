#pragma once

#include <cstring>
#include <memory>

#include "base/file.h"

namespace detfuse {

/// A fresh folder, which goes with the last copy of this.
class ScratchFolder {
 public:
  static StatusOr<ScratchFolder> Create() {
    std::error_code error;
    std::string name = std::filesystem::temp_directory_path(error) / "detfuse-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      return UnavailableError("cannot create ", name, ": ", std::strerror(errno));
    return ScratchFolder(name);
  }

  const Path& path() const { return *path_; }

 private:
  explicit ScratchFolder(const Path& path)
      : path_(new Path(path), [](const Path* made) {
          std::error_code ignored;
          std::filesystem::remove_all(*made, ignored);
          delete made;
        }) {}

  std::shared_ptr<const Path> path_;
};

}  // namespace detfuse
