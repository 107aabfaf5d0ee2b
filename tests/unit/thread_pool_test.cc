#include "runtime/cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <atomic>

#include "base/float_mode.h"
#include "base/parallel.h"

namespace detfuse {
namespace {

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
  std::vector<std::byte> first(kScratchHeaderBytes), second(kScratchHeaderBytes);
  pool.Run({{attend, {reinterpret_cast<int64_t>(&meeting)}, 2}}, {first.data(), second.data()});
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

TEST(ParallelFor, HelpersHaveTheCallersFloatMode) {
  const FloatModeScope restore(FE_DFL_MODE);
  std::fesetround(FE_UPWARD);
  Meeting meeting;
  ParallelFor(2, 2, [&](int64_t item) { meeting.Attend(item); });
  EXPECT_THAT(meeting.modes, testing::Each(FE_UPWARD));
}

}  // namespace
}  // namespace detfuse
