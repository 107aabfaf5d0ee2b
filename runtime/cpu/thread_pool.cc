#include "runtime/cpu/thread_pool.h"

#include <cstring>

#include "base/parallel.h"
#include "base/stopwatch.h"

namespace detfuse {
namespace {

void Pause() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads, Team team)
    : asked_(threads > 0 ? threads : UsableCores()),
      team_(std::move(team)),
      size_(ThreadsFor(threads)),
      seats_(team_ ? std::max(asked_, size_) : size_) {
  if (team_) return;
  try {
    for (int thread = 1; thread < size_; ++thread)
      workers_.emplace_back(&ThreadPool::Serve, this, thread);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  present_ = size_ = workers_.size() + 1;
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  Announce();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(std::span<const Task> tasks, std::span<std::byte* const> scratch) {
  rest_ = tasks;
  scratch_ = scratch;
  callers_mode_ = CurrentFloatMode();
  if (team_) present_ = 0;
  if (!Deal(0)) return;
  if (!team_) return WorkToTheEnd(0);
  // OpenMP would end the threads that it is not asked for, and later start them again.
  team_(Join, this, asked_);
  CountCores();
}

void ThreadPool::Serve(int thread) {
  for (int seen = news_; !stopping_; seen = news_) {
    Work(thread);
    Await(seen);
  }
}

// A team's threads are numbered as they come. Those for which there is no core leave at once.
void ThreadPool::Join(void* pool) {
  ThreadPool& self = *static_cast<ThreadPool*>(pool);
  const int thread = self.present_++;
  if (thread < self.asked_) self.seats_[thread].core = sched_getcpu();
  if (thread < std::ssize(self.scratch_)) self.WorkToTheEnd(thread);
}

// A host that binds each thread to a core has more cores than the caller's affinity shows.
void ThreadPool::CountCores() {
  if (size_ >= asked_) return;
  const int known = CPU_COUNT(&cores_);
  for (const Seat& seat : seats_) {
    if (seat.core >= 0) CPU_SET(seat.core, &cores_);
  }
  if (const int seen = CPU_COUNT(&cores_); seen > known)
    size_ = std::clamp(WithinQuota(seen), size_, asked_);
}

void ThreadPool::WorkToTheEnd(int thread) {
  for (int seen = news_; running_; seen = news_) {
    Work(thread);
    Await(seen);
  }
}

// A task cannot end before this thread reports, so all that it claims is of one task.
void ThreadPool::Work(int thread) {
  std::optional<uint32_t> grain = Claim(thread);
  if (!grain) return;
  const FloatModeScope mode(&callers_mode_);
  int64_t done = 0;
  for (; grain; grain = Claim(thread), ++done)
    Call(thread, *grain * grain_, std::min((*grain + 1) * grain_, task_.items));
  if (left_.fetch_sub(done) > done || Deal(thread)) return;
  running_ = false;
  Announce();
}

std::optional<uint32_t> ThreadPool::Claim(int thread) {
  Seat& own = seats_[thread];
  for (std::atomic<Stretch>* stretch : {&own.taken, &own.dealt}) {
    for (Stretch left = *stretch; left.first < left.end;) {
      if (stretch->compare_exchange_weak(left, {left.first + 1, left.end})) return left.first;
    }
  }
  const int threads = std::min<int>(present_, seats_.size());
  for (int distance = 1; distance < threads; ++distance) {
    Seat& other = seats_[(thread + distance) % threads];
    for (std::atomic<Stretch>* stretch : {&other.dealt, &other.taken}) {
      for (Stretch left = *stretch; left.first < left.end;) {
        const uint32_t middle = left.first + (left.end - left.first) / 2;
        if (!stretch->compare_exchange_weak(left, {left.first, middle})) continue;
        own.taken = {middle + 1, left.end};
        return middle;
      }
    }
  }
  return std::nullopt;
}

#ifdef __clang__
// UBSan would look for a type before a kernel's code.
[[clang::no_sanitize("function")]]
#endif
void ThreadPool::Call(int thread, int64_t first, int64_t end) {
  std::byte* scratch = scratch_[thread];
  if (std::exchange(seats_[thread].turn, turn_) != turn_)
    std::memset(scratch, 0, kScratchHeaderBytes);
  for (int64_t item = first; item < end; ++item) task_.kernel(task_.arguments, item, scratch);
}

// Does the tasks that cannot be shared, and deals the first that can. False if there is none.
bool ThreadPool::Deal(int thread) {
  constexpr int64_t kMostGrainsEach = 256;
  while (!rest_.empty()) {
    task_ = rest_.front();
    rest_ = rest_.subspan(1);
    ++turn_;
    if (task_.items <= 1 || (team_ ? asked_ : size_) == 1) {
      Call(thread, 0, task_.items);
      continue;
    }
    grain_ = (task_.items - 1) / (kMostGrainsEach * size_) + 1;
    const int64_t grains = (task_.items - 1) / grain_ + 1,
                  threads = std::clamp<int64_t>(present_, 1, scratch_.size());
    const auto start = [&](int64_t i) -> uint32_t { return (grains * i + threads - 1) / threads; };
    left_.store(grains, std::memory_order_relaxed);
    running_.store(true, std::memory_order_relaxed);
    // The task may end, and the next be dealt, as soon as its last grain is out.
    for (int64_t i = 0; i < threads; ++i) {
      if (start(i) < start(i + 1))
        seats_[i].dealt.store({start(i), start(i + 1)}, std::memory_order_release);
    }
    Announce();
    return true;
  }
  return false;
}

void ThreadPool::Announce() {
  ++news_;
  news_.notify_all();
}

// Most waits are shorter than a system call, and nearly all than waking from sleep. After a run
// the patience is only for a caller that is about to come back.
void ThreadPool::Await(int seen) const {
  constexpr double kSpinMilliseconds = 0.01, kIdleMilliseconds = 0.1, kPatienceMilliseconds = 1;
  for (const Stopwatch waited; news_ == seen;) {
    const double so_far = waited.Milliseconds();
    if (so_far > (running_ ? kPatienceMilliseconds : kIdleMilliseconds)) return news_.wait(seen);
    so_far < kSpinMilliseconds ? Pause() : std::this_thread::yield();
  }
}

}  // namespace detfuse
