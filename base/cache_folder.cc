#include "base/cache_folder.h"

#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace detfuse {
namespace {

// Most systems whose umask is 002 give each user a group, of the same name or number.
bool IsOwnersOwnGroup(const struct stat& info) {
  std::vector<char> user_text(1 << 14), group_text(1 << 14);
  passwd user_entry, *user = nullptr;
  group group_entry, *owners = nullptr;
  getpwuid_r(info.st_uid, &user_entry, user_text.data(), user_text.size(), &user);
  const int error =
      getgrgid_r(info.st_gid, &group_entry, group_text.data(), group_text.size(), &owners);
  if (!owners) return error != ERANGE && info.st_gid == info.st_uid;
  const std::string_view name = user ? user->pw_name : "";
  for (char** member = owners->gr_mem; *member; ++member) {
    if (*member != name) return false;
  }
  return owners->gr_name == name || info.st_gid == info.st_uid;
}

// How someone else could have written an open file or folder, or null.
const char* Exposure(int file) {
  struct stat info;
  if (fstat(file, &info) != 0 || (info.st_uid != geteuid() && info.st_uid != 0))
    return "another user owns";
  // With an access list, the group's bits are the most that it gives anyone.
  const bool shared =
      (info.st_mode & S_IWGRP) != 0 &&
      (fgetxattr(file, "system.posix_acl_access", nullptr, 0) > 0 || !IsOwnersOwnGroup(info));
  return shared || (info.st_mode & S_IWOTH) != 0 ? "other users may write" : nullptr;
}

bool IsNews(const std::string& warning) {
  // A compilation may outlive the process's destructors.
  static auto& given = *new std::set<std::string>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return given.insert(warning).second;
}

}  // namespace

bool CacheFolder::Trusts(int file, std::string_view what) const {
  const char* exposure = Exposure(file);
  if (!exposure) return true;
  const std::string warning =
      Cat("not using ", what, "the cache folder ", path_.string(), ", which ", exposure,
          "; set DETFUSE_CACHE_DIR to a folder that only you may write");
  if (warn_ && IsNews(warning)) warn_(warning);
  return false;
}

bool CacheFolder::Trusted() const {
  if (path_.empty()) return false;
  const Descriptor folder(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.number >= 0) return Trusts(folder.number, "");
  // One that this user may not list can still be another's to fill.
  const Descriptor unlisted(open(path_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  return unlisted.number < 0 || Trusts(unlisted.number, "");
}

// What is checked is what was opened, since a name can come to mean another file.
std::string CacheFolder::Read(const std::string& name) const {
  const Descriptor folder(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.number < 0 || !Trusts(folder.number, "")) return "";
  const Descriptor file(
      openat(folder.number, name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (file.number < 0 || !Trusts(file.number, "some files in ")) return "";
  return ReadOpenFile(file.number, name).value_or("");
}

Status CacheFolder::Write(const std::string& name, std::string bytes, bool secret) const {
  return Trusted() ? WriteOwnFiles({{path_ / name, std::move(bytes)}}, secret) : OkStatus();
}

}  // namespace detfuse
