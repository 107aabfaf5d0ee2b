// A folder whose files decide what machine code runs.
#pragma once

#include <functional>

#include "base/file.h"

namespace detfuse {

/// Uses the folder, and each file in it, only if none but this user and root can have written it.
class CacheFolder {
 public:
  /// Hears why something is not used, once in a process.
  using Warn = std::function<void(const std::string&)>;

  /// With an empty `path` it holds nothing.
  explicit CacheFolder(Path path, Warn warn = nullptr)
      : path_(std::move(path)), warn_(std::move(warn)) {}

  const Path& path() const { return path_; }

  /// Also true of a folder that is yet to be made.
  bool Trusted() const;

  /// "" if the file is missing or not to be trusted.
  std::string Read(const std::string& name) const;

  /// Leaves a folder that is not trusted alone. Others may not read a `secret` file.
  Status Write(const std::string& name, std::string bytes, bool secret) const;

 private:
  bool Trusts(int file, std::string_view what) const;

  Path path_;
  Warn warn_;
};

}  // namespace detfuse
