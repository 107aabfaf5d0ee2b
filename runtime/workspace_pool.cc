#include "runtime/workspace_pool.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace detfuse {

// Freeing may wait or call the host's allocator, so blocks are destroyed outside the lock.
struct WorkspacePool::Place {
  static inline std::mutex mutex;  // Of every place and handle.

  // Never destroyed, since a host may release its plans as it exits.
  static std::map<Key, Place>& All() {
    static auto* const places = new std::map<Key, Place>;
    return *places;
  }

  // A child that kept the host's blocks would hold their pages after its parent wrote new ones.
  static void StartChild() {
    if (const auto host = All().find({}); host != All().end()) host->second.idle.clear();
    mutex.unlock();
  }
  static inline const int fork_handlers =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, StartChild);

  std::vector<Loan> idle;  // From the smallest.
  int handles = 0;
  RunClock clock;
};

WorkspacePool::WorkspacePool(Key key) : key_(std::move(key)) {
  const std::lock_guard lock(Place::mutex);
  place_ = &Place::All()[key_];
  ++place_->handles;
}

template <class Predicate>
std::vector<WorkspacePool::Loan> WorkspacePool::Remove(const Predicate& unwanted) {
  std::vector<Loan> removed;
  const std::lock_guard lock(Place::mutex);
  for (Loan& block : place_->idle) {
    if (unwanted(*block)) removed.push_back(std::move(block));
  }
  std::erase(place_->idle, nullptr);
  return removed;
}

WorkspacePool::~WorkspacePool() {
  Remove([&](const Block& block) { return block.plan == this; });
  const std::lock_guard lock(Place::mutex);
  if (--place_->handles == 0) Place::All().erase(key_);
}

StatusOr<WorkspacePool::Loan> WorkspacePool::Take(int64_t bytes, const Borrower& borrower,
                                                  const Allocate& allocate) {
  const auto stale = [&](const Block& block) { return block.needed_at < place_->clock.horizon(); };
  const auto at_rest = [](const Block& block) { return !block.end || block.end->Reached(); };
  Remove([&](const Block& block) { return stale(block) && at_rest(block); });

  std::unique_lock lock(Place::mutex);
  place_->clock.CountRun(hand_);
  const int64_t now = place_->clock.now();
  if (bytes == 0) return Loan();

  // A stream keeps to its own blocks if it can, so that its CUDA graphs keep their addresses.
  std::vector<Loan>& idle = place_->idle;
  for (const bool own : {true, false}) {
    const auto found = std::ranges::find_if(idle, [&](const Loan& block) {
      return block->bytes >= bytes && !stale(*block) &&
             (own ? block->last.stream == borrower.stream : at_rest(*block));
    });
    if (found == idle.end()) continue;
    Loan block = std::move(*found);
    idle.erase(found);
    if (bytes > block->bytes / 2) block->needed_at = now;
    return block;
  }

  // An outgrown block on a GPU is left to go stale, because freeing it would wait.
  const auto larger = std::ranges::lower_bound(idle, bytes, {}, &Block::bytes);
  const int64_t outgrown = larger == idle.begin() ? 0 : larger[-1]->bytes;
  Loan replaced;
  if (outgrown > 0 && !larger[-1]->end) {
    replaced = std::move(larger[-1]);
    idle.erase(larger - 1);
  }
  lock.unlock();
  replaced = nullptr;

  int64_t size = std::max(bytes, outgrown + outgrown / 2);
  StatusOr<std::shared_ptr<std::byte>> memory = allocate(size);
  if (!memory.ok()) {
    Remove([](const Block&) { return true; });
    memory = allocate(size = bytes);
  }
  RETURN_IF_ERROR(Annotate(memory.status(), "the workspace"));
  return std::make_unique<Block>(Block{.memory = *memory, .bytes = size, .needed_at = now});
}

void WorkspacePool::Return(Loan block) {
  if (!block) return;
  block->plan = this;
  const std::lock_guard lock(Place::mutex);
  const auto position = std::ranges::lower_bound(place_->idle, block->bytes, {}, &Block::bytes);
  place_->idle.insert(position, std::move(block));
}

WorkspacePool::Loan WorkspacePool::Withdraw(int64_t bytes, const void* execution) {
  bool found = false;
  std::vector<Loan> one = Remove([&](const Block& block) {
    return block.last.execution == execution && bytes <= block.bytes && bytes > block.bytes / 2 &&
           !std::exchange(found, true);
  });
  return found ? std::move(one[0]) : nullptr;
}

}  // namespace detfuse
