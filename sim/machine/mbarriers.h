// A block's mbarriers. A copy that signals one moves its data at the last moment allowed: when a
// thread waits on it, and nothing else keeps the phase from completing.
#pragma once

#include <deque>
#include <map>

#include "sim/machine/bulk_transfer.h"
#include "sim/machine/races.h"

namespace sim {

/// Each is known by its offset in shared memory, and `by` is the thread that uses it.
class Mbarriers {
 public:
  using Access = RaceDetector::Access;

  Mbarriers(RaceDetector& races, std::vector<std::byte>& shared) : races_(races), shared_(shared) {}

  void Reset() { all_.clear(); }
  void Init(Access by, uint32_t offset, uint32_t count);
  void Invalidate(Access by, uint32_t offset);
  /// `fence.mbarrier_init`.
  void FenceInits(int warp);

  void Expect(Access by, uint32_t offset, int64_t bytes);
  /// Gives the phase that it arrived in.
  uint32_t Arrive(Access by, uint32_t offset, uint32_t count, bool releases);
  /// Whether the phase of this parity is over.
  bool Test(Access by, uint32_t offset, uint32_t parity, bool acquires);
  void StartLoad(Access by, uint32_t offset, BulkTransfer load);

  /// Fails if a copy is still on its way into shared memory.
  void RequireNoCopies() const;
  /// Grows with everything that could let a waiting thread go on.
  uint64_t changes() const { return changes_; }

 private:
  struct Mbarrier {
    Access init;
    bool init_fenced = false;
    uint32_t expected = 0, pending = 0, phase = 0;
    int64_t bytes = 0;
    bool observed = true;  // Whether a wait has seen the last phase end.
    std::deque<BulkTransfer> loads;
    RaceDetector::Clock gathering, completed;
  };

  Mbarrier& Find(Access by, uint32_t offset);
  void Settle(Mbarrier& barrier);

  RaceDetector& races_;
  std::vector<std::byte>& shared_;
  std::map<uint32_t, Mbarrier> all_;
  uint64_t changes_ = 0;
  uint32_t loads_done_ = 0;  // The clock of the copies.
};

}  // namespace sim
