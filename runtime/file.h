// Whole-file input and output.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "runtime/status.h"

namespace detfuse {

using Path = std::filesystem::path;

/// Paths and their contents.
using Files = std::vector<std::pair<Path, std::string>>;

inline constexpr uint64_t kMaxFileBytes = uint64_t{4} << 30;
/// How the names of files that are being written begin.
inline constexpr std::string_view kDraftPrefix = ".detfuse-";

StatusOr<std::string> ReadFile(const Path& path);

/// Reads a file that a model names. Neither the name nor a link may lead out of `folder`.
StatusOr<std::string> ReadFileInside(const Path& folder, const Path& name);

/// Creates missing folders, writes every file under a temporary name, then renames them all.
/// A reader never sees part of a file, and a failed write leaves existing files as they were.
Status WriteFiles(const Files& files);

/// A file name for any text: separators, control characters and `%` become `%XX`, and a name too
/// long for a file system is cut and ends in a hash.
std::string EscapeFileName(std::string_view name);

/// One of detfuse's own libraries: beside the program or library that is running, or in `../lib`.
Path FindCompanion(const std::string& name);

/// `$DETFUSE_CACHE_DIR`, else `detfuse` in the user's cache folder.
Path DefaultCacheFolder();

/// The value of an environment variable, or "" when it is not set.
std::string Environment(const char* name);

}  // namespace detfuse
