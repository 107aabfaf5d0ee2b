// The memory that runs borrow for their intermediates.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/status.h"
#include "runtime/run_clock.h"

namespace detfuse {

/// A plan's handle on the pool of one place: the host, a GPU's context, or a caller's allocator.
/// Any number of threads may use it, and so may a forked child.
///
/// The plans in a place share its blocks, so it holds about one for each run in flight. A block is
/// freed once the last run that needed half of it is stale, by the place's `RunClock`.
class WorkspacePool {
 public:
  /// An execution, and the stream that it queues its work on. Empty on the host.
  struct Borrower {
    const void* execution = nullptr;
    const void* stream = nullptr;
  };

  /// The end of some queued work. Destroying it waits for that.
  class Fence {
   public:
    virtual ~Fence() = default;
    /// It does not wait.
    virtual bool Reached() const = 0;
  };

  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
    /// On a GPU, the last borrower and the end of its run, which may still be queued.
    Borrower last = {};
    std::unique_ptr<Fence> end = nullptr;

    const WorkspacePool* plan = nullptr;  // That gave it back.
    int64_t needed_at = 0;
  };
  /// Null for none. Destroying one waits for its last run, and frees it.
  using Loan = std::unique_ptr<Block>;
  using Allocate = std::function<StatusOr<std::shared_ptr<std::byte>>(int64_t bytes)>;

  /// Handles with one key share a pool. The empty key is the host's.
  using Key = std::pair<const void*, const void*>;
  explicit WorkspacePool(Key key = {});
  /// Frees the blocks that this plan used last.
  ~WorkspacePool();
  WorkspacePool(const WorkspacePool&) = delete;
  WorkspacePool& operator=(const WorkspacePool&) = delete;

  /// Counts a run, and gives it the smallest block that fits, or none for 0 bytes. One that is in
  /// use on another stream is passed over, so that streams do not wait for each other.
  StatusOr<Loan> Take(int64_t bytes, const Borrower& borrower, const Allocate& allocate);
  void Return(Loan block);

  /// A block that about fits and that `execution` used last, if there is one. It calls no driver.
  Loan Withdraw(int64_t bytes, const void* execution);

 private:
  struct Place;

  template <class Predicate>
  std::vector<Loan> Remove(const Predicate& unwanted);

  const Key key_;
  Place* place_;
  RunClock::Hand hand_;
};

}  // namespace detfuse
