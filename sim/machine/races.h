// Finds races on one block's shared memory, from the order that its barriers give to accesses.
// The verdict does not depend on the order in which the simulator happens to run the warps.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "sim/machine/kernel.h"

namespace sim {

enum class Use : uint8_t {
  kRead,
  kWrite,
  kStrongRead,   // Volatile, relaxed or acquire. Two strong accesses never race.
  kStrongWrite,  // Those, and atomics.
  kAsyncWrite,   // A cp.async that has not been waited for.
};

inline bool Writes(Use use) { return use != Use::kRead && use != Use::kStrongRead; }

class RaceDetector {
 public:
  /// Stands for the lane in an access that a warp makes as one, such as ldmatrix.
  static constexpr int kWholeWarp = kLanes;

  /// For each warp, the time before which its accesses are known to have happened.
  using Clock = std::array<uint32_t, 32>;

  /// One word, since the time goes into copying and comparing these.
  struct Access {
    uint64_t time : 28;  // On its warp's clock; 0 for no access.
    uint64_t line : 22;
    uint64_t warp : 5;
    uint64_t lane : 6;
    Use use : 3;
  };

  void Reset(uint32_t shared_bytes, int warps, Dim3 block);

  /// Records an aligned access, and fails if it races. A write that leaves the bytes `unchanged`
  /// does not race with the write that put them there.
  void Record(Access access, uint32_t offset, uint32_t bytes, bool unchanged = false);

  /// Turns a `kAsyncWrite` into a write that its thread makes now.
  void CompleteCopy(int warp, uint32_t offset, uint32_t bytes);

  void SyncLanes(int warp, Mask lanes, Mask live);

  /// A barrier's clock gathers from each warp that arrives, and is given to each that waited.
  void Release(int warp, Clock& barrier);
  void Acquire(int warp, const Clock& barrier);

 private:
  // Two unordered reads, from different warps if possible, are enough to convict any writer.
  struct Cell {
    Access write, read, other_read;
  };
  struct WarpClocks {
    uint32_t now = 1;
    Clock warps{};
    std::vector<Clock> lanes;  // The same between lanes; empty before a partial warp barrier.
  };

  bool Ordered(Access first, Access second) const;
  void Check(Access first, Access second, uint32_t offset) const;
  [[noreturn]] void Report(Access first, Access second, uint32_t offset) const;
  void Refine(uint32_t bytes);

  Dim3 block_;
  int cell_shift_ = 4;  // A cell is as wide as the narrowest access so far.
  std::vector<Cell> cells_;
  std::vector<WarpClocks> clocks_;
};

}  // namespace sim
