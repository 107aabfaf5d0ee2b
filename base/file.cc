#include "base/file.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <random>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "base/host_memory.h"
#include "base/lists.h"
#include "base/sources.h"

namespace detfuse {

namespace fs = std::filesystem;

namespace {

constexpr char kDraftPrefix[] = ".detfuse-";
constexpr char kAccessList[] = "system.posix_acl_access";

Status CannotRead(const Path& path, std::string_view reason) {
  return InvalidArgumentError("cannot read ", path.string(), ": ", reason);
}

Status CannotWrite(const Path& path, std::string_view reason) {
  return UnavailableError("cannot write ", path.string(), ": ", reason);
}

Path FolderOf(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

bool IsInside(const Path& path, const Path& folder) {
  const Path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

// Where a file's bytes go.
struct Destination {
  Path path;
  mode_t mode = 0600;                   // Of a new file, before the umask.
  std::optional<struct stat> old = {};  // The file that it takes after.
};

StatusOr<Destination> DestinationOf(const Path& path) {
  Destination to{path};
  if (stat(path.c_str(), &to.old.emplace()) != 0) {
    if (errno != ENOENT && errno != ENOTDIR) return CannotWrite(path, std::strerror(errno));
    to.old.reset();
  } else if (!S_ISREG(to.old->st_mode)) {
    return CannotWrite(path, "it exists and is not a regular file");
  }
  RETURN_IF_ERROR(Sources::Current().CheckSpared(path));
  if (to.old && faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0)
    return CannotWrite(path, std::strerror(errno));
  // By hand, since the last link may lead to a file that is yet to be made.
  std::error_code error;
  for (int links = 0; links < MAXSYMLINKS && fs::is_symlink(to.path, error); ++links) {
    struct statfs system;  // As /dev/stdout is, whose file a shell may be appending to.
    if (statfs(FolderOf(to.path).c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC)
      return CannotWrite(path, "it is an open stream, not a regular file");
    to.path = FolderOf(to.path) / fs::read_symlink(to.path, error);
  }
  return to;
}

StatusOr<std::vector<Destination>> DestinationsOf(const std::vector<Path>& paths) {
  std::vector<Destination> all;
  std::set<Path> taken;
  for (const Path& path : paths) {
    ASSIGN_OR_RETURN(all.emplace_back(), DestinationOf(path));
    std::error_code error;
    const Path real = fs::weakly_canonical(fs::absolute(all.back().path, error), error);
    if (!error && !taken.insert(real).second)
      return CannotWrite(path, "another output goes to the same file");
  }
  return all;
}

// Lets nobody at `file` who could not get at the one that it replaces.
bool TakeAfter(int file, const Destination& to) {
  const bool same_group =
      fchown(file, to.old->st_uid, to.old->st_gid) == 0 || fchown(file, -1, to.old->st_gid) == 0;
  std::string list(XATTR_SIZE_MAX, '\0');
  const ssize_t size = getxattr(to.path.c_str(), kAccessList, list.data(), list.size());
  if (size <= 0) fremovexattr(file, kAccessList);  // The folder may have given it one.
  const bool same_list = size <= 0 || fsetxattr(file, kAccessList, list.data(), size, 0) == 0;
  const mode_t mode = to.old->st_mode & 0777, others = mode & 07;
  // Some file systems have no modes to set.
  return fchmod(file, same_group && same_list ? mode : mode & (0707 | others << 3)) == 0 ||
         errno == EPERM || errno == ENOTSUP;
}

// Gives 0 or the `errno`. With `link_as`, the file gets that name once it is whole.
int Fill(int file, std::string_view bytes, const Destination& to, const char* link_as = nullptr) {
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
  if (error == 0 && to.old && !TakeAfter(file, to)) error = errno;
  return close(file) != 0 && error == 0 ? errno : error;
}

// A file with no name goes with a process that is killed. Not every file system has those.
int WriteDraft(const Path& draft, std::string_view bytes, const Destination& to) {
  constexpr int kFlags = O_WRONLY | O_CLOEXEC;
  const int unnamed = open(draft.parent_path().c_str(), kFlags | O_TMPFILE, to.mode);
  if (Fill(unnamed, bytes, to, draft.c_str()) == 0) return 0;
  return Fill(open(draft.c_str(), kFlags | O_CREAT | O_EXCL, to.mode), bytes, to);
}

Status Replace(const Files& files, const std::vector<Destination>& destinations) {
  std::random_device random;
  std::error_code error;
  std::vector<Path> drafts;
  const absl::Cleanup remove_drafts = [&] {
    for (const Path& draft : drafts) fs::remove(draft, error);
  };
  for (size_t i = 0; i < files.size(); ++i) {
    // Processes in several containers may share both a folder and a number.
    drafts.push_back(FolderOf(destinations[i].path) /
                     Cat(kDraftPrefix, getpid(), "-", random(), "-", random()));
    if (const int failure = WriteDraft(drafts.back(), files[i].second, destinations[i]))
      return CannotWrite(files[i].first, std::strerror(failure));
  }
  for (size_t i = 0; i < files.size(); ++i) {
    fs::rename(drafts[i], destinations[i].path, error);
    if (error) return CannotWrite(files[i].first, error.message());
  }
  return {};
}

// Missing folders above it are made too, which anyone may enter whom the umask lets.
Status CreateFolder(const Path& folder, mode_t mode) {
  std::error_code ignored;
  const Path named = folder.has_filename() ? folder : folder.parent_path();
  if (named.empty() || fs::is_directory(named, ignored)) return {};
  if (named.has_relative_path()) RETURN_IF_ERROR(CreateFolder(named.parent_path(), mode | 0755));
  const int error = mkdir(named.c_str(), mode) == 0 ? 0 : errno == EEXIST ? ENOTDIR : errno;
  if (error == 0 || fs::is_directory(named, ignored)) return {};  // Another may have made it.
  return UnavailableError("cannot create ", folder.string(), ": ", std::strerror(error));
}

}  // namespace

int OpenToRead(const Path& path) {
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
}

StatusOr<uint64_t> SizeOfOpenFile(int file, const Path& path) {
  struct stat info;
  if (file < 0 || fstat(file, &info) != 0) return CannotRead(path, std::strerror(errno));
  if (S_ISDIR(info.st_mode)) return CannotRead(path, std::strerror(EISDIR));
  if (!S_ISREG(info.st_mode)) return CannotRead(path, "it is not a regular file");
  if (static_cast<uint64_t>(info.st_size) > kMaxFileBytes)
    return InvalidArgumentError(path.string(), " is past the limit of ", kMaxFileBytes,
                                " bytes for a file");
  return info.st_size;
}

StatusOr<std::string> ReadOpenFile(int file, const Path& path) {
  ASSIGN_OR_RETURN(const uint64_t size, SizeOfOpenFile(file, path));
  std::string bytes;
  bytes.reserve(size);
  AskForHugePages(bytes.data(), size);
  bytes.resize(size);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(file, bytes.data() + done, bytes.size() - done);
    if (count == 0) return CannotRead(path, "it is shorter than its size says");
    if (count < 0 && errno != EINTR) return CannotRead(path, std::strerror(errno));
    done += std::max<ssize_t>(count, 0);
  }
  return bytes;
}

StatusOr<std::string> ReadFile(const Path& path) {
  const Descriptor file(OpenToRead(path));
  ASSIGN_OR_RETURN(std::string bytes, ReadOpenFile(file.number, path));
  RETURN_IF_ERROR(CheckNotLfsPointer(bytes, path.string()));
  Sources::Record(file.number, path);
  return bytes;
}

Status CheckNotLfsPointer(std::string_view bytes, std::string_view name) {
  if (!bytes.starts_with("version https://git-lfs.github.com/spec/")) return {};
  return InvalidArgumentError(
      name, " is a Git LFS pointer, not the file itself; `git lfs pull` fetches that");
}

StatusOr<std::string> ReadFileBeside(const Path& model, const Path& name) {
  std::error_code error, ignored;
  const bool in_memory = !fs::is_regular_file(model, ignored);
  const Path folder = in_memory ? model : model.parent_path();
  // Links are followed first, so that none leads out.
  const Path root = fs::canonical(folder / ".", error);
  const Path real = error ? Path() : fs::weakly_canonical(root / name, error);
  if (error) return CannotRead(folder / name, error.message());
  const Path blobs = real.parent_path();
  const bool in_hub_cache = !in_memory && blobs.filename() == "blobs" &&
                            fs::canonical(model, ignored).parent_path() == blobs &&
                            IsInside(fs::canonical((root / name).parent_path(), ignored), root);
  if (name.empty() || name.is_absolute() || !(IsInside(real, root) || in_hub_cache))
    return InvalidArgumentError(Quoted(name.string()), " is not inside the model's folder");
  return ReadFile(folder / name);
}

Status CheckWritable(const std::vector<Path>& paths) { return DestinationsOf(paths).status(); }

Status WriteFiles(const Files& files) {
  const std::vector<Path> paths = ListOf(files, &Files::value_type::first);
  ASSIGN_OR_RETURN(std::vector<Destination> destinations, DestinationsOf(paths));
  for (Destination& to : destinations) {
    RETURN_IF_ERROR(CreateFolder(FolderOf(to.path), 0777));
    if (!to.old) to.mode = Sources::Current().ModeIn(FolderOf(to.path));
  }
  return Replace(files, destinations);
}

Status CreateOwnFolder(const Path& folder, bool secret) {
  return CreateFolder(folder, secret ? 0700 : 0755);
}

Status WriteOwnFiles(const Files& files, bool secret) {
  std::vector<Destination> destinations;
  for (const auto& [path, bytes] : files) {
    RETURN_IF_ERROR(CreateOwnFolder(FolderOf(path), secret));
    destinations.push_back({path, secret ? 0600u : 0644u});
  }
  return Replace(files, destinations);
}

bool IsDraft(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with(kDraftPrefix) && std::ranges::count(name, '-') == 3 &&
         name.find_first_not_of("0123456789-", std::strlen(kDraftPrefix)) == std::string::npos;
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

StatusOr<void*> OpenCompanion(const std::string& name, const char* variable) {
  const Path chosen = Environment(variable), path = chosen.empty() ? FindCompanion(name) : chosen;
  if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  if (!chosen.empty())
    return UnavailableError(variable, " names a library that cannot be opened: ", dlerror());
  if (access(path.c_str(), F_OK) == 0) return UnavailableError("cannot open ", dlerror());
  return UnavailableError(name, " is missing from ", path.parent_path().string(),
                          " and from ../lib; copy it from detfuse's package, or set ", variable,
                          " to its path");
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
