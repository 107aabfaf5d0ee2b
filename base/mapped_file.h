// A file that is read in place.
#pragma once

#include <functional>
#include <memory>

#include "base/file.h"

namespace detfuse {

class MappedFile {
 public:
  /// It refuses what `ReadFile` does, and the file likewise becomes one of the thread's `Sources`.
  static StatusOr<std::shared_ptr<const MappedFile>> Open(const Path& path);
  ~MappedFile();

  /// They change with the file, and to touch one past its end kills the process.
  std::string_view bytes() const { return bytes_; }
  /// Reads what the file holds now from `offset` on, which is safe whatever has happened to it.
  void Scan(uint64_t offset, const std::function<void(std::string_view)>& take) const;

  /// A number that changes whenever the file may have, and what it was when the file was opened.
  int64_t Stamp() const;
  int64_t first_stamp() const { return first_stamp_; }

 private:
  explicit MappedFile(const Path& path) : file_(OpenToRead(path)) {}

  const Descriptor file_;
  int64_t first_stamp_ = 0;
  std::string_view bytes_;
};

}  // namespace detfuse
