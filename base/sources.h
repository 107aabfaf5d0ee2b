// The files that some work has read. What it writes must not replace them, nor show what they hold
// to anyone who may not read them.
#pragma once

#include <sys/stat.h>

#include "base/file.h"

namespace detfuse {

class Sources {
 public:
  class Scope;

  /// Those of a model that its host read or built, which may be private for all that is known.
  static Sources InMemory();

  /// Those of this thread's innermost scope or, outside any, `InMemory`.
  static const Sources& Current();
  /// Adds an open file to them.
  static void Record(int file, const Path& path);
  /// Adds a file that belongs with them, though it may not be read.
  static void Record(const Path& path);

  /// Fails if `path` is one of them, by any name.
  Status CheckSpared(const Path& path) const;

  /// The same, but `path` may be replaced, as a file that is brought up to date is.
  Sources Except(const Path& path) const;

  /// The widest mode for a new file in `folder`.
  mode_t ModeIn(const Path& folder) const;

  bool KnownPublic() const;

 private:
  std::vector<std::pair<Path, struct stat>> files_;
  bool in_memory_ = false;
};

/// One piece of work on this thread, which goes on from `earlier` work.
class Sources::Scope {
 public:
  explicit Scope(Sources earlier = {});
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  Sources own_;
  Sources* outer_;
};

}  // namespace detfuse
