#include "runtime/file.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>

#include "absl/cleanup/cleanup.h"

namespace detfuse {

namespace fs = std::filesystem;

namespace {

std::string Hex(const char* format, unsigned long long value) {
  char text[24];
  std::snprintf(text, sizeof(text), format, value);
  return text;
}

// Gives 0 or the `errno`. With `link_as`, the file gets that name once it is whole.
int Fill(int file, std::string_view bytes, const char* link_as = nullptr) {
  if (file < 0) return errno;
  int error = 0;
  for (ssize_t count = 0; !bytes.empty() && error == 0;
       bytes.remove_prefix(std::max<ssize_t>(count, 0))) {
    count = write(file, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) error = errno;
  }
  if (error == 0 && link_as &&
      linkat(AT_FDCWD, Cat("/proc/self/fd/", file).c_str(), AT_FDCWD, link_as, AT_SYMLINK_FOLLOW) !=
          0)
    error = errno;
  return close(file) != 0 && error == 0 ? errno : error;
}

// A file with no name goes with a process that is killed. Not every file system has those.
int WriteDraft(const Path& draft, std::string_view bytes) {
  constexpr int kFlags = O_WRONLY | O_CLOEXEC, kMode = 0666;
  if (Fill(open(draft.parent_path().c_str(), kFlags | O_TMPFILE, kMode), bytes, draft.c_str()) == 0)
    return 0;
  return Fill(open(draft.c_str(), kFlags | O_CREAT | O_EXCL, kMode), bytes);
}

}  // namespace

StatusOr<std::string> ReadFile(const Path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  if (error) return Invalid("cannot read ", path.string(), ": ", error.message());
  if (size > kMaxFileBytes)
    return Invalid(path.string(), " is past the limit of ", kMaxFileBytes, " bytes for a file");
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), size)) {
    return Invalid("cannot read ", path.string(), ": ", std::strerror(errno));
  }
  return bytes;
}

StatusOr<std::string> ReadFileInside(const Path& folder, const Path& name) {
  // Links are followed first, so that none leads out.
  std::error_code error;
  const Path root = fs::canonical(folder / ".", error);
  const Path inside = fs::weakly_canonical(root / name, error).lexically_relative(root);
  if (error) return Invalid("cannot read ", (folder / name).string(), ": ", error.message());
  if (name.empty() || name.is_absolute() || inside.empty() || *inside.begin() == "..") {
    return Invalid(Quoted(name.string()), " is not inside the model's folder");
  }
  return ReadFile(folder / name);
}

Status WriteFiles(const Files& files) {
  std::random_device random;
  std::error_code error;
  std::vector<Path> drafts;
  const absl::Cleanup remove_drafts = [&] {
    for (const Path& draft : drafts) fs::remove(draft, error);
  };
  for (const auto& [path, bytes] : files) {
    if (fs::exists(path, error) && !fs::is_regular_file(path, error)) {
      return Unavailable("cannot write ", path.string(), ": it exists and is not a regular file");
    }
    const Path folder = path.has_parent_path() ? path.parent_path() : ".";
    fs::create_directories(folder, error);
    if (error) return Unavailable("cannot create ", folder.string(), ": ", error.message());
    // Processes in several containers may share both a folder and a number.
    drafts.push_back(folder / Cat(kDraftPrefix, getpid(), "-", random(), "-", random()));
    if (const int failure = WriteDraft(drafts.back(), bytes))
      return Unavailable("cannot write ", path.string(), ": ", std::strerror(failure));
  }
  for (size_t i = 0; i < files.size(); ++i) {
    fs::rename(drafts[i], files[i].first, error);
    if (error) return Unavailable("cannot write ", files[i].first.string(), ": ", error.message());
  }
  return {};
}

std::string EscapeFileName(std::string_view name) {
  constexpr size_t kLongest = 240;
  std::string escaped;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a: the same on every machine.
  for (const unsigned char c : name) {
    const bool plain = c >= ' ' && c != 0x7f && c != '/' && c != '\\' && c != '%';
    escaped += plain ? std::string(1, c) : Hex("%%%02llX", c);
    hash = (hash ^ c) * 0x100000001b3;
  }
  if (escaped.size() <= kLongest) return escaped;
  return escaped.substr(0, kLongest - 18) + Hex("%%%%%016llx", hash);
}

Path FindCompanion(const std::string& name) {
  // The program itself has no name in its link map.
  Dl_info info;
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&FindCompanion), &info, reinterpret_cast<void**>(&map),
          RTLD_DL_LINKMAP);
  std::error_code error;
  const Path folder =
      fs::canonical(map && *map->l_name ? map->l_name : "/proc/self/exe", error).parent_path();
  const Path installed = folder.parent_path() / "lib" / name;
  return !fs::exists(folder / name, error) && fs::exists(installed, error) ? installed
                                                                           : folder / name;
}

Path DefaultCacheFolder() {
  if (const Path chosen = Environment("DETFUSE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const Path cache = Environment("XDG_CACHE_HOME"); !cache.empty()) return cache / "detfuse";
  const Path home = Environment("HOME");
  return home.empty() ? home : home / ".cache" / "detfuse";
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace detfuse
