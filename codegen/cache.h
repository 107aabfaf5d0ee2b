// Compiled kernels on disk. Any number of one user's processes may share a folder.
#pragma once

#include "base/cache_folder.h"
#include "runtime/plan.h"

namespace detfuse {

class KernelCache {
 public:
  explicit KernelCache(CacheFolder folder, int64_t max_bytes = int64_t{1} << 30)
      : folder_(std::move(folder)), max_bytes_(max_bytes) {}

  /// `key` is everything that decides the result. Fills in the PTX, cubin and log, unless the entry
  /// is missing, damaged or not to be trusted.
  bool Load(const std::string& key, Module& module) const;

  /// The entry appears whole or not at all. Others may read it if they may read the thread's
  /// `Sources`.
  Status Store(const std::string& key, const Module& module) const;

  /// Removes the entries that were used longest ago, until the rest fit the limit.
  void Trim() const;

 private:
  CacheFolder folder_;
  int64_t max_bytes_;
};

}  // namespace detfuse
