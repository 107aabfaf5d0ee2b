// The threads that run a plan on the CPU.
#pragma once

#include <sched.h>

#include <atomic>
#include <span>
#include <thread>
#include <vector>

#include "base/float_mode.h"
#include "runtime/cpu/kernel.h"
#include "runtime/executable.h"

namespace detfuse {

/// One launch, with its numbers worked out.
struct Task {
  HostKernel kernel;
  const int64_t* arguments;
  int64_t items;
};

/// Each thread is dealt a stretch of a task's items, so that it finds in its cache what it wrote in
/// the task before. It then takes the far half of what another has left, and so no task waits for a
/// thread that is late. Whoever ends a task deals the next.
class ThreadPool {
 public:
  /// The caller of `Run` is one of the `threads`, which `ThreadsFor` limits. With a team, the pool
  /// starts none of its own.
  explicit ThreadPool(int threads, Team team = {});
  ~ThreadPool();

  /// The most threads that work in the next run.
  int size() const { return size_; }

  /// Runs the tasks in order, each on all the threads. `scratch` has an entry for each thread that
  /// `size` once gave. A team may have grown since, and its other threads then stay idle.
  void Run(std::span<const Task> tasks, std::span<std::byte* const> scratch);

 private:
  struct Stretch {
    uint32_t first, end;  // In grains.
  };
  // Only a dealer fills `dealt`, and only the seat's own thread fills `taken`.
  struct alignas(128) Seat {
    std::atomic<Stretch> dealt, taken;
    uint64_t turn = 0;  // Of the last task that its thread worked on.
    int core = -1;      // Where a team's thread arrived.
  };

  void Serve(int thread);
  static void Join(void* pool);
  void WorkToTheEnd(int thread);
  void Work(int thread);
  std::optional<uint32_t> Claim(int thread);
  void Call(int thread, int64_t first, int64_t end);
  bool Deal(int thread);
  void Announce();
  void Await(int seen) const;
  void CountCores();

  const int asked_;
  const Team team_;
  int size_;
  cpu_set_t cores_{};  // Those that a team has been seen on.
  std::vector<Seat> seats_;
  std::vector<std::thread> workers_;

  // These change only while no item is left, so a thread may read them while it holds one.
  std::span<const Task> rest_;
  std::span<std::byte* const> scratch_;
  femode_t callers_mode_{};
  Task task_{};
  int64_t grain_ = 1;  // Items that are claimed as one.
  uint64_t turn_ = 0;

  alignas(128) std::atomic<int64_t> left_ = 0;  // Grains.
  alignas(128) std::atomic<int> news_ = 0;      // Changes once any of these has.
  std::atomic<int> present_ = 0;
  std::atomic<bool> running_ = false, stopping_ = false;
};

}  // namespace detfuse
