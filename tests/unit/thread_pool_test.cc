#include "runtime/cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <atomic>

#include "base/float_mode.h"
#include "base/parallel.h"

namespace detfuse {
namespace {

void RunOn(ThreadPool& pool, const std::vector<Task>& tasks) {
  std::vector<Ints> memory(pool.size(), Ints(kScratchHeaderBytes / 8, -1));
  pool.Run(tasks, ListOf(memory, [](Ints& it) { return reinterpret_cast<std::byte*>(it.data()); }));
}

void OnNewThreads(void (*work)(void*), void* job, int threads) {
  std::vector<std::jthread> team(threads);
  for (std::jthread& thread : team) thread = std::jthread(work, job);
}

// Each of two items waits for the other, so two threads take one each.
struct Meeting {
  void Attend(int64_t item) {
    modes[item] = std::fegetround();
    for (++arrived; arrived < 2;) std::this_thread::yield();
  }

  std::atomic<int> arrived = 0;
  std::array<int, 2> modes = {};
};

std::array<int, 2> ModesOfWorkers(ThreadPool& pool, int rounding) {
  const FloatModeScope restore(FE_DFL_MODE);
  std::fesetround(rounding);
  Meeting meeting;
  const HostKernel attend = [](const int64_t* arguments, int64_t item, auto*) {
    reinterpret_cast<Meeting*>(arguments[0])->Attend(item);
  };
  const auto address = reinterpret_cast<int64_t>(&meeting);
  RunOn(pool, {{attend, &address, 2}});
  return meeting.modes;
}

TEST(ThreadPool, WorkersTakeEachCallersFloatMode) {
  ThreadPool pool(2);
  for (const int rounding : {FE_UPWARD, FE_TONEAREST, FE_TOWARDZERO})
    EXPECT_THAT(ModesOfWorkers(pool, rounding), testing::Each(rounding));
}

TEST(ThreadPool, AHostsThreadsGetTheirOwnModeBack) {
  std::array<int, 2> afterwards = {};
  ThreadPool pool(2, [&](void (*work)(void*), void* job, int) {
    const auto serve = [&](int thread) {
      std::fesetround(FE_DOWNWARD);
      work(job);
      afterwards[thread] = std::fegetround();
    };
    const std::jthread first(serve, 0), second(serve, 1);
  });
  EXPECT_THAT(ModesOfWorkers(pool, FE_UPWARD), testing::Each(FE_UPWARD));
  EXPECT_THAT(afterwards, testing::Each(FE_DOWNWARD));
}

// Notes for each item how many its thread had done of the task before it.
void Number(const int64_t* arguments, int64_t item, std::byte* scratch) {
  reinterpret_cast<int64_t*>(arguments[0])[item] += ++*reinterpret_cast<int64_t*>(scratch);
}

TEST(ThreadPool, EachThreadsHeaderIsClearedOnceForEachTask) {
  for (const Team& team : {Team(), Team(OnNewThreads)}) {
    ThreadPool pool(5, team);
    std::vector<Ints> numbers;
    for (const int items : {3, 1, 0, 1, 100'003, 2, 1281, 1, 7}) numbers.emplace_back(items);
    const Ints addresses =
        ListOf(numbers, [](const Ints& it) { return reinterpret_cast<int64_t>(it.data()); });
    std::vector<Task> tasks;
    tasks.reserve(numbers.size());
    for (const Ints& task : numbers)
      tasks.push_back({Number, &addresses[tasks.size()], std::ssize(task)});
    RunOn(pool, tasks);
    for (const Ints& task : numbers) {
      Ints threads_with(task.size() + 1);  // At least so many items.
      for (const int64_t number : task) ++threads_with.at(number);
      EXPECT_EQ(std::exchange(threads_with[0], 5), 0);
      EXPECT_TRUE(std::ranges::is_sorted(threads_with, std::greater()));
    }
  }
}

TEST(ThreadPool, AThreadThatHelpsWalksUpTheFarHalfOfWhatIsLeft) {
  // Item 0 holds up its thread until the other has done all the rest.
  struct Log {
    Ints order;
    std::atomic<int> begun = 0;
  } log;
  const HostKernel note = [](const int64_t* arguments, int64_t item, auto*) {
    auto& [order, begun] = *reinterpret_cast<Log*>(arguments[0]);
    while (item > 0 && begun == 0) std::this_thread::yield();
    if (item > 0) order.push_back(item);
    ++begun;
    while (item == 0 && begun < 16) std::this_thread::yield();
  };
  const auto address = reinterpret_cast<int64_t>(&log);
  ThreadPool pool(2);
  RunOn(pool, {{note, &address, 16}});
  EXPECT_EQ(log.order, (Ints{8, 9, 10, 11, 12, 13, 14, 15, 4, 5, 6, 7, 2, 3, 1}));
}

TEST(ThreadPool, NoMoreThreadsWorkThanThereAreCores) {
  const int cores = UsableCores();
  int asked = 0;
  unsetenv("DETFUSE_OVERSUBSCRIBE");
  ThreadPool own(cores + 6), lent(cores + 6, [&](void (*work)(void*), void* job, int threads) {
    OnNewThreads(work, job, asked = threads);
  });
  setenv("DETFUSE_OVERSUBSCRIBE", "1", 1);
  for (ThreadPool* pool : {&own, &lent}) {
    Ints numbers(100'000);
    const auto address = reinterpret_cast<int64_t>(numbers.data());
    RunOn(*pool, {{Number, &address, std::ssize(numbers)}});
    EXPECT_EQ(pool->size(), cores);
    EXPECT_EQ(std::ranges::count(numbers, 0), 0);
    EXPECT_LE(std::ranges::count(numbers, 1), cores);
  }
  EXPECT_EQ(asked, cores + 6);
}

// As OpenMP's are under `OMP_PROC_BIND`, where the caller's own affinity is one core.
TEST(ThreadPool, ATeamWhoseThreadsAreBoundHasAllTheirCores) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  const int expected = std::min(UsableCores(), 2);
  const auto on_core = [&](int index, const std::function<void()>& work) {
    const std::jthread thread([&] {
      int core = 0;
      while (!CPU_ISSET(core, &allowed) || index-- > 0) ++core;
      cpu_set_t one{};
      CPU_SET(core, &one);
      sched_setaffinity(0, sizeof one, &one);
      work();
    });
  };
  on_core(0, [&] {
    unsetenv("DETFUSE_OVERSUBSCRIBE");
    ThreadPool pool(4, [&](void (*work)(void*), void* job, int threads) {
      for (int i = 0; i < threads; ++i) on_core(i % expected, [&] { work(job); });
    });
    setenv("DETFUSE_OVERSUBSCRIBE", "1", 1);
    Ints numbers(10);
    const auto address = reinterpret_cast<int64_t>(numbers.data());
    RunOn(pool, {{Number, &address, 10}});
    EXPECT_EQ(pool.size(), expected);
  });
}

TEST(ThreadPool, ATeamThatHasGrownKeepsToTheScratchThatItIsGiven) {
  ThreadPool pool(4, OnNewThreads);
  ASSERT_EQ(pool.size(), 4);
  Ints numbers(1'000'000), memory(kScratchHeaderBytes / 8);
  const auto address = reinterpret_cast<int64_t>(numbers.data());
  const Task task{Number, &address, std::ssize(numbers)};
  const std::array<std::byte*, 4> scratch = {reinterpret_cast<std::byte*>(memory.data())};
  pool.Run({&task, 1}, std::span(scratch).first(1));
  EXPECT_EQ(memory[0], numbers.size());
}

TEST(ParallelFor, HelpersHaveTheCallersFloatMode) {
  const FloatModeScope restore(FE_DFL_MODE);
  std::fesetround(FE_UPWARD);
  Meeting meeting;
  ParallelFor(2, 2, [&](int64_t item) { meeting.Attend(item); });
  EXPECT_THAT(meeting.modes, testing::Each(FE_UPWARD));
}

}  // namespace
}  // namespace detfuse
