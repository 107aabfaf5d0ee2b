#include "base/sources.h"

#include <unistd.h>

#include <algorithm>

namespace detfuse {
namespace {

thread_local Sources* current = nullptr;

// The time tells a file from a later one that was given its number.
bool AreSame(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino && a.st_size == b.st_size &&
         a.st_mtim.tv_sec == b.st_mtim.tv_sec && a.st_mtim.tv_nsec == b.st_mtim.tv_nsec;
}

}  // namespace

Sources::Scope::Scope(Sources earlier)
    : own_(std::move(earlier)), outer_(std::exchange(current, &own_)) {}

Sources::Scope::~Scope() { current = outer_; }

Sources Sources::InMemory() {
  Sources sources;
  sources.in_memory_ = true;
  return sources;
}

const Sources& Sources::Current() {
  static const Sources none = InMemory();
  return current ? *current : none;
}

void Sources::Record(int file, const Path& path) {
  if (struct stat info; current && fstat(file, &info) == 0)
    current->files_.emplace_back(path, info);
}

void Sources::Record(const Path& path) {
  if (struct stat info; current && stat(path.c_str(), &info) == 0)
    current->files_.emplace_back(path, info);
}

Status Sources::CheckSpared(const Path& path) const {
  struct stat info;
  if (stat(path.c_str(), &info) != 0) return {};
  for (const auto& [name, source] : files_) {
    if (AreSame(source, info)) {
      return InvalidArgumentError("writing ", path.string(), " would overwrite the input ",
                                  name.string(), "; give the output another place");
    }
  }
  return {};
}

Sources Sources::Except(const Path& path) const {
  Sources rest = *this;
  if (struct stat info; stat(path.c_str(), &info) == 0)
    std::erase_if(rest.files_, [&](const auto& file) { return AreSame(file.second, info); });
  return rest;
}

mode_t Sources::ModeIn(const Path& folder) const {
  struct stat info;
  const bool inherits = stat(folder.c_str(), &info) == 0 && (info.st_mode & S_ISGID) != 0;
  const gid_t group = inherits ? info.st_gid : getegid();
  mode_t mode = 0666;
  for (const auto& [name, source] : files_) {
    if ((source.st_mode & S_IROTH) != 0) continue;
    mode &= (source.st_mode & S_IRGRP) != 0 && source.st_gid == group ? 0660 : 0600;
  }
  return mode;
}

bool Sources::KnownPublic() const {
  return !in_memory_ && std::ranges::all_of(files_, [](const auto& file) {
    return (file.second.st_mode & S_IROTH) != 0;
  });
}

}  // namespace detfuse
