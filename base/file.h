// Whole-file input and output.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"

namespace detfuse {

using Path = std::filesystem::path;

/// Paths and their contents.
using Files = std::vector<std::pair<Path, std::string>>;

inline constexpr uint64_t kMaxFileBytes = uint64_t{4} << 30;

/// The file becomes one of the thread's `Sources`.
StatusOr<std::string> ReadFile(const Path& path);
/// As `open`, but it does not wait for a pipe's writer.
int OpenToRead(const Path& path);
/// These take a regular file that is open. `path` is for messages.
StatusOr<uint64_t> SizeOfOpenFile(int file, const Path& path);
StatusOr<std::string> ReadOpenFile(int file, const Path& path);

/// Refuses what Git leaves in place of a large file that it has not fetched.
Status CheckNotLfsPointer(std::string_view bytes, std::string_view name);

/// Reads a file that a model names. `model` is its file or, if it is in memory, its folder. Neither
/// the name nor a link may lead out of that folder, except as in a Hugging Face cache, where the
/// model and the file are links into one `blobs` folder.
StatusOr<std::string> ReadFileBeside(const Path& model, const Path& name);

/// Creates missing folders, writes every file under a temporary name, then renames them all.
/// A reader never sees part of a file, and a failed write leaves existing files as they were.
/// Links are followed. A file that is replaced keeps its permissions and, if it can, its owner and
/// group. A new one is as private as the thread's `Sources`.
Status WriteFiles(const Files& files);

/// What `WriteFiles` asks before it writes anything: each path is a file of its own, and is new, or
/// else is a regular file that may be written and is none of the thread's `Sources`.
Status CheckWritable(const std::vector<Path>& paths);

/// `WriteFiles` for files that detfuse itself names, as in a cache. It replaces whatever has the
/// name. Nobody else may write the files or the folders that it makes, nor read them if `secret`.
Status WriteOwnFiles(const Files& files, bool secret);
Status CreateOwnFolder(const Path& folder, bool secret);

/// Whether this is the temporary name of a file that is being written.
bool IsDraft(const Path& path);

/// One of detfuse's own libraries: beside the program or library that is running, or in `../lib`.
Path FindCompanion(const std::string& name);
/// Opens that library for good, or the one that this environment variable names.
StatusOr<void*> OpenCompanion(const std::string& name, const char* variable);

/// `$DETFUSE_CACHE_DIR`, else `detfuse` in the user's cache folder.
Path DefaultCacheFolder();

/// The value of an environment variable, or "" when it is not set.
std::string Environment(const char* name);

/// Closes what `open` gave, unless that failed.
struct Descriptor {
  explicit Descriptor(int number) : number(number) {}
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  const int number;
};

}  // namespace detfuse
