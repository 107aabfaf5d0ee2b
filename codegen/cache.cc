// An entry is `CHECKSUM SIZE SIZE SIZE\n` and then the log, PTX and cubin. The checksum covers the
// key too, so an entry under the wrong name counts as damaged.
#include "codegen/cache.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/str_format.h"
#include "base/sources.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace detfuse {
namespace {

namespace fs = std::filesystem;

constexpr char kExtension[] = ".dfkernel";

std::string Digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

std::string EntryName(const std::string& key) { return Digest(key) + kExtension; }

bool IsEntry(const Path& path) {
  const std::string stem = path.stem();
  return path.extension() == kExtension && stem.size() == Digest("").size() &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

bool KernelCache::Load(const std::string& key, Module& module) const {
  const std::string name = EntryName(key), entry = folder_.Read(name);
  const size_t split = std::min(entry.find(' '), entry.size());
  if (entry.substr(0, split) != Digest(key + entry.substr(split))) return false;
  std::istringstream stream(entry.substr(split));
  size_t log = 0, ptx = 0, cubin = 0;
  stream >> log >> ptx >> cubin;
  const std::string_view body = std::string_view(entry).substr(entry.find('\n') + 1);
  if (log + ptx + cubin != body.size()) return false;
  module.log = body.substr(0, log);
  module.assembly = body.substr(log, ptx);
  module.binary = body.substr(log + ptx);
  std::error_code ignored;
  fs::last_write_time(folder_.path() / name, fs::file_time_type::clock::now(), ignored);
  return true;
}

Status KernelCache::Store(const std::string& key, const Module& module) const {
  const std::string rest =
      Cat(" ", module.log.size(), " ", module.assembly.size(), " ", module.binary.size(), "\n",
          module.log, module.assembly, module.binary);
  return folder_.Write(EntryName(key), Digest(key + rest) + rest,
                       !Sources::Current().KnownPublic());
}

void KernelCache::Trim() const {
  if (!folder_.Trusted()) return;
  std::vector<std::tuple<fs::file_time_type, int64_t, Path>> entries;
  std::error_code error, gone;  // Another process may be trimming too.
  for (fs::directory_iterator file(folder_.path(), error), end; !error && file != end;
       file.increment(error)) {
    if (IsDraft(file->path()) &&
        file->last_write_time(gone) < fs::file_time_type::clock::now() - std::chrono::hours(1)) {
      fs::remove(file->path(), gone);  // Its writer was killed.
    }
    if (!IsEntry(file->path())) continue;
    const int64_t bytes = file->file_size(gone);
    if (!gone) entries.emplace_back(file->last_write_time(gone), bytes, file->path());
  }
  std::ranges::sort(entries, std::greater());
  int64_t total = 0;
  for (const auto& [time, bytes, path] : entries) {
    total += bytes;
    if (total > max_bytes_) fs::remove(path, gone);
  }
}

}  // namespace detfuse
