// The threads that run a plan on the CPU.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/cpu/kernel.h"
#include "runtime/executable.h"

namespace detfuse {

/// One launch, with its numbers worked out.
struct Task {
  HostKernel kernel;
  Ints arguments;
  int64_t items;
};

/// Its threads are woken once for each run, and sleep between runs.
class ThreadPool {
 public:
  /// The caller of `Run` is one of the `threads`. 0 means `UsableCores()`. With a team, the pool
  /// starts none of its own.
  explicit ThreadPool(int threads, Team team = {});
  ~ThreadPool();

  int size() const { return team_ ? wanted_ : workers_.size() + 1; }

  /// Runs the tasks in order, each on all the threads. `scratch` has an entry for each thread.
  void Run(std::vector<Task> tasks, std::vector<std::byte*> scratch);

 private:
  class Job;
  void Serve(int thread);

  const int wanted_;
  const Team team_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::shared_ptr<Job> job_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace detfuse
