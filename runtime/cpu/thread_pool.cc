#include "runtime/cpu/thread_pool.h"

#include <atomic>
#include <cstring>

#include "base/float_mode.h"
#include "base/parallel.h"
#include "base/stopwatch.h"

namespace detfuse {

// Each thread owns a stretch of each task's items, so that it finds in its cache what it wrote in
// the task before. It then helps with the others' stretches, and so no task waits for a thread that
// is late.
class ThreadPool::Job {
 public:
  Job(std::vector<Task> tasks, std::vector<std::byte*> scratch)
      : tasks_(std::move(tasks)),
        scratch_(std::move(scratch)),
        taken_(tasks_.size() * scratch_.size()),
        done_(tasks_.size()) {}

  void Work(int thread) {
    const FloatModeScope mode(&callers_mode_);
    for (int task = finished_; task < std::ssize(tasks_); task = finished_) {
      const int64_t done = Share(task, thread);
      if (done > 0 && done_[task].value.fetch_add(done) + done == tasks_[task].items) {
        ++finished_;
        finished_.notify_all();
      }
      AwaitEndOf(task);
    }
  }

  // For a team's threads, which are numbered as they come.
  static void Join(void* job) {
    Job& self = *static_cast<Job*>(job);
    if (const int thread = self.joined_++; thread < std::ssize(self.scratch_)) self.Work(thread);
  }

 private:
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

#ifdef __clang__
  // UBSan would look for a type before a kernel's code, which may start its page.
  [[clang::no_sanitize("function")]]
#endif
  int64_t Share(int index, int thread) {
    const Task& task = tasks_[index];
    const int64_t threads = scratch_.size();
    int64_t done = 0;
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (thread + turn) % threads;
      const int64_t first = task.items * owner / threads, end = task.items * (owner + 1) / threads;
      std::atomic<int64_t>& taken = taken_[index * threads + owner].value;
      for (int64_t item = first + taken++; item < end; item = first + taken++) {
        if (done++ == 0) std::memset(scratch_[thread], 0, kScratchHeaderBytes);
        task.kernel(task.arguments.data(), item, scratch_[thread]);
      }
    }
    return done;
  }

  // The wait is mostly shorter than waking from sleep would be.
  void AwaitEndOf(int task) const {
    constexpr double kPatienceMilliseconds = 1;
    const Stopwatch waited;
    while (finished_ == task && waited.Milliseconds() < kPatienceMilliseconds)
      std::this_thread::yield();
    finished_.wait(task);
  }

  const femode_t callers_mode_ = CurrentFloatMode();
  const std::vector<Task> tasks_;
  const std::vector<std::byte*> scratch_;
  std::vector<Counter> taken_, done_;
  std::atomic<int> joined_ = 0;
  alignas(64) std::atomic<int> finished_ = 0;
};

ThreadPool::ThreadPool(int threads, Team team)
    : wanted_(threads > 0 ? threads : UsableCores()), team_(std::move(team)) {
  try {
    while (size() < wanted_) workers_.emplace_back(&ThreadPool::Serve, this, size());
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Serve(int thread) {
  for (std::shared_ptr<Job> last;; last->Work(thread)) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return stopping_ || job_ != last; });
    if (stopping_) return;
    last = job_;
  }
}

void ThreadPool::Run(std::vector<Task> tasks, std::vector<std::byte*> scratch) {
  std::erase_if(tasks, [](const Task& task) { return task.items == 0; });
  const bool shared = std::ranges::any_of(tasks, [](const Task& task) { return task.items > 1; });
  const auto job = std::make_shared<Job>(std::move(tasks), std::move(scratch));
  if (shared && team_) return team_(Job::Join, job.get(), size());
  if (shared) {
    {
      const std::lock_guard lock(mutex_);
      job_ = job;
    }
    posted_.notify_all();
  }
  job->Work(0);
}

}  // namespace detfuse
