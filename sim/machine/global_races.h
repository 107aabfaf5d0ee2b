// Finds races between blocks on the words of global memory that a kernel's atomics change.
#pragma once

#include <set>

#include "sim/machine/races.h"

namespace sim {

/// What some blocks of one launch did in global memory.
class GlobalAccesses {
 public:
  struct Access {
    uint64_t address, bytes, block;
    int line;
    Use use;
  };

  /// Keeps every write. Reads are far more, so it keeps them only from the first atomic in their
  /// allocation on. Returns whether it kept this one.
  bool Record(const Access& access, uint64_t allocation);
  void Append(const GlobalAccesses& other);

  /// Fails if one block read or wrote, in the ordinary way, what another changed atomically.
  void Check(const Kernel& kernel, Dim3 grid) const;

 private:
  std::vector<Access> atomic_, ordinary_;
  std::set<uint64_t> with_atomics_;  // Allocations.
};

}  // namespace sim
