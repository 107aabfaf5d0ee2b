#include "sim/machine/races.h"

#include <algorithm>

#include "sim/error.h"

namespace sim {
namespace {

bool IsStrong(Use use) { return use == Use::kStrongRead || use == Use::kStrongWrite; }

void Join(RaceDetector::Clock& into, const RaceDetector::Clock& from) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], from[i]);
}

}  // namespace

void RaceDetector::Reset(uint32_t shared_bytes, int warps, Dim3 block) {
  block_ = block;
  cell_shift_ = 4;
  cells_.assign((shared_bytes + 15) / 16, {});
  clocks_.resize(warps);
  for (WarpClocks& clocks : clocks_) {
    clocks.now = 1;
    clocks.warps = {};
    clocks.lanes.clear();
  }
}

inline bool RaceDetector::Ordered(Access first, Access second) const {
  if (first.use == Use::kAsyncWrite) return false;
  const WarpClocks& clocks = clocks_[second.warp];
  if (first.time == 0 || first.time < clocks.warps[first.warp]) return true;
  if (first.warp != second.warp) return false;
  if (first.lane == second.lane || first.lane == kWholeWarp) return true;
  if (second.lane == kWholeWarp || clocks.lanes.empty()) return false;
  return first.time < clocks.lanes[second.lane][first.lane];
}

inline void RaceDetector::Check(Access first, Access second, uint32_t offset) const {
  if (Ordered(first, second) || (IsStrong(first.use) && IsStrong(second.use))) return;
  Report(first, second, offset);
}

void RaceDetector::Report(Access first, Access second, uint32_t offset) const {
  const int lane = second.lane == kWholeWarp ? -1 : int(second.lane);
  const std::string other =
      first.lane == kWholeWarp ? Cat("warp ", int(first.warp))
                               : Cat("thread ", block_.At(first.warp * kLanes + first.lane).Text());
  const std::string access =
      Cat("shared-memory race: ", Writes(second.use) ? "write" : "read", " at offset ", offset);
  if (first.use == Use::kAsyncWrite) {
    FailLane(lane, kLaunchFailed, access, ", the destination of a cp.async that ", other,
             " started at PTX line ", int(first.line), " and has not waited for");
  }
  FailLane(lane, kLaunchFailed, access, " with no barrier after the ",
           Writes(first.use) ? "write" : "read", " by ", other, " at PTX line ", int(first.line));
}

void RaceDetector::Refine(uint32_t bytes) {
  const int split = cell_shift_ - std::countr_zero(bytes);
  cells_.resize(cells_.size() << split);
  for (size_t i = cells_.size(); i-- > 0;) cells_[i] = cells_[i >> split];
  cell_shift_ -= split;
}

void RaceDetector::Record(Access access, uint32_t offset, uint32_t bytes, bool unchanged) {
  if (bytes >> cell_shift_ == 0) Refine(bytes);
  access.time = clocks_[access.warp].now;
  Cell* cell = &cells_[offset >> cell_shift_];
  for (const Cell* end = cell + (bytes >> cell_shift_); cell != end; ++cell) {
    if (!unchanged || cell->write.use == Use::kAsyncWrite) Check(cell->write, access, offset);
    if (Writes(access.use)) {
      Check(cell->read, access, offset);
      Check(cell->other_read, access, offset);
      cell->write = access;
      continue;
    }
    if (!Ordered(cell->read, access) &&
        (cell->read.warp != access.warp || Ordered(cell->other_read, access))) {
      cell->other_read = cell->read;
    }
    cell->read = access;
  }
}

void RaceDetector::CompleteCopy(int warp, uint32_t offset, uint32_t bytes) {
  for (uint32_t i = offset >> cell_shift_; i < (offset + bytes) >> cell_shift_; ++i) {
    cells_[i].write.use = Use::kWrite;
    cells_[i].write.time = clocks_[warp].now;
  }
}

void RaceDetector::SyncLanes(int warp, Mask lanes, Mask live) {
  WarpClocks& clocks = clocks_[warp];
  ++clocks.now;
  if ((live & ~lanes) == 0) {
    clocks.warps[warp] = clocks.now;
    return;
  }
  clocks.lanes.resize(kLanes);
  Clock joined{};
  ForLanes(lanes, [&](int lane) { Join(joined, clocks.lanes[lane]); });
  ForLanes(lanes, [&](int lane) { joined[lane] = clocks.now; });
  ForLanes(lanes, [&](int lane) { clocks.lanes[lane] = joined; });
}

void RaceDetector::Release(int warp, Clock& barrier) {
  WarpClocks& clocks = clocks_[warp];
  clocks.warps[warp] = ++clocks.now;
  Join(barrier, clocks.warps);
}

void RaceDetector::Acquire(int warp, const Clock& barrier) { Join(clocks_[warp].warps, barrier); }

}  // namespace sim
