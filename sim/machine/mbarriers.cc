#include "sim/machine/mbarriers.h"

#include "sim/error.h"

namespace sim {
namespace {

constexpr int64_t kMaxCount = (1 << 20) - 1;
constexpr char kLoad[] = "a bulk copy";

template <class... Parts>
[[noreturn]] void Refuse(Mbarriers::Access by, uint32_t offset, const Parts&... why) {
  FailLane(by.lane, kLaunchFailed, "the mbarrier at offset ", offset, " ", why...);
}

}  // namespace

Mbarriers::Mbarrier& Mbarriers::Find(Access by, uint32_t offset) {
  const auto found = all_.find(offset);
  if (found == all_.end()) Refuse(by, offset, "is not initialised");
  if (!races_.Ordered(found->second.init, by)) {
    Refuse(by, offset, "is used with no barrier after its mbarrier.init at PTX line ",
           int(found->second.init.line));
  }
  return found->second;
}

void Mbarriers::Init(Access by, uint32_t offset, uint32_t count) {
  if (count < 1 || count > kMaxCount) Refuse(by, offset, "cannot count ", count, " arrivals");
  const auto [entry, added] = all_.try_emplace(offset);
  if (!added) Refuse(by, offset, "is initialised twice");
  entry->second.init = by;
  entry->second.expected = entry->second.pending = count;
}

void Mbarriers::Invalidate(Access by, uint32_t offset) {
  if (!Find(by, offset).loads.empty()) Refuse(by, offset, "still has a copy to wait for");
  all_.erase(offset);
}

void Mbarriers::FenceInits(int warp) {
  for (auto& [offset, barrier] : all_) barrier.init_fenced |= int(barrier.init.agent) == warp;
}

void Mbarriers::Settle(Mbarrier& barrier) {
  ++changes_;
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.completed = barrier.gathering;
  barrier.observed = false;
}

void Mbarriers::Expect(Access by, uint32_t offset, int64_t bytes) {
  Mbarrier& barrier = Find(by, offset);
  barrier.bytes += bytes;
  if (std::abs(barrier.bytes) > kMaxCount)
    Refuse(by, offset, "cannot count ", barrier.bytes, " bytes");
  Settle(barrier);
}

uint32_t Mbarriers::Arrive(Access by, uint32_t offset, uint32_t count, bool releases) {
  Mbarrier& barrier = Find(by, offset);
  if (!barrier.observed) Refuse(by, offset, "gets an arrival with no wait for its last phase");
  if (count < 1 || count > barrier.pending)
    Refuse(by, offset, "gets ", count, " arrivals, and its phase lacks ", barrier.pending);
  const uint32_t phase = barrier.phase;
  barrier.pending -= count;
  if (releases) races_.Release(by.agent, barrier.gathering);
  Settle(barrier);
  return phase;
}

bool Mbarriers::Test(Access by, uint32_t offset, uint32_t parity, bool acquires) {
  Mbarrier& barrier = Find(by, offset);
  const auto over = [&] { return barrier.phase % 2 != parity % 2; };
  for (; !over() && barrier.pending == 0 && !barrier.loads.empty(); barrier.loads.pop_front()) {
    const BulkTransfer& load = barrier.loads.front();
    load.Load(shared_.data());
    races_.CompleteCopy(++loads_done_, load.offset, load.bytes);
    barrier.gathering.seen[races_.AsyncAgent(kLoad, offset)] = loads_done_ + 1;
    barrier.bytes -= load.bytes;
    Settle(barrier);
  }
  if (!over()) return false;
  barrier.observed = true;
  if (acquires) races_.Acquire(by.agent, barrier.completed);
  return true;
}

void Mbarriers::StartLoad(Access by, uint32_t offset, BulkTransfer load) {
  Mbarrier& barrier = Find(by, offset);
  if (!barrier.init_fenced && !races_.Fenced(barrier.init, by)) {
    Refuse(by, offset, "is given to a bulk copy with no fence after its mbarrier.init",
           " at PTX line ", int(barrier.init.line));
  }
  Access write = by;
  write.agent = races_.AsyncAgent(kLoad, offset);
  write.use = Use::kAsyncWrite;
  races_.RecordAsync(write, {&by, 1}, load.offset, load.bytes);
  barrier.loads.push_back(std::move(load));
  ++changes_;
}

void Mbarriers::RequireNoCopies() const {
  for (const auto& [offset, barrier] : all_) {
    if (barrier.loads.empty()) continue;
    Fail(kLaunchFailed, "the block ends with no wait for the bulk copy at PTX line ",
         barrier.loads[0].line);
  }
}

}  // namespace sim
