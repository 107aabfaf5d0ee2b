#include "base/mapped_file.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "base/sources.h"

namespace detfuse {

StatusOr<std::shared_ptr<const MappedFile>> MappedFile::Open(const Path& path) {
  const std::shared_ptr<MappedFile> mapped(new MappedFile(path));
  const int file = mapped->file_.number;
  ASSIGN_OR_RETURN(const uint64_t size, SizeOfOpenFile(file, path));
  mapped->first_stamp_ = mapped->Stamp();
  if (size > 0) {
    const void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (start == MAP_FAILED)
      return UnavailableError("cannot map ", path.string(), ": ", std::strerror(errno));
    mapped->bytes_ = {static_cast<const char*>(start), size};
  }
  RETURN_IF_ERROR(CheckNotLfsPointer(mapped->bytes_, path.string()));
  Sources::Record(file, path);
  return std::shared_ptr<const MappedFile>(mapped);
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::Scan(uint64_t offset, const std::function<void(std::string_view)>& take) const {
  std::string piece(size_t{1} << 16, '\0');
  while (true) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file_.number, piece.data(), piece.size(), offset));
    if (count <= 0) return;
    take({piece.data(), static_cast<size_t>(count)});
    offset += count;
  }
}

// No program can set a file's time of change. The size tells of a change within the clock's tick.
int64_t MappedFile::Stamp() const {
  struct stat info = {};
  fstat(file_.number, &info);
  return info.st_ctim.tv_sec * 1'000'000'000 + info.st_ctim.tv_nsec + info.st_size;
}

}  // namespace detfuse
