// Compiled kernels on disk. Any number of processes may share a folder.
#pragma once

#include "runtime/file.h"
#include "runtime/plan.h"

namespace detfuse {

class KernelCache {
 public:
  /// An empty `folder` turns the cache off.
  explicit KernelCache(Path folder, int64_t max_bytes = int64_t{1} << 30)
      : folder_(std::move(folder)), max_bytes_(max_bytes) {}

  /// `key` is everything that decides the result. Fills in the PTX, cubin and log, unless the entry
  /// is missing or damaged.
  bool Load(const std::string& key, Module& module) const;

  /// The entry appears whole or not at all.
  Status Store(const std::string& key, const Module& module) const;

  /// Removes the entries that were used longest ago, until the rest fit the limit.
  void Trim() const;

 private:
  Path EntryPath(const std::string& key) const;

  Path folder_;
  int64_t max_bytes_;
};

}  // namespace detfuse
