// Counts the sectors of global requests and the bank conflicts of shared ones.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <span>

namespace sim {

/// What one lane of a request reads or writes.
struct Touch {
  uint64_t address;
  uint32_t bytes;
  int lane;
};

struct Site {
  int line;
  bool shared, writes;

  auto operator<=>(const Site&) const = default;
};

/// The cost is 32-byte sectors in global memory, and passes over the banks in shared memory.
struct Tally {
  uint64_t requests = 0, cost = 0;
  uint64_t least = 0;  // The cost with whole sectors, or with no conflicts.
};

using Traffic = std::map<Site, Tally>;

/// Adds one warp's request. Local memory and parameters do not count.
void CountRequest(std::span<const Touch> touches, int line, bool writes, Traffic& traffic);

}  // namespace sim
