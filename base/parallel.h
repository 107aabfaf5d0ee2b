// A loop over host threads.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <future>
#include <vector>

namespace detfuse {

/// As many of `cores` as the quota of this process's control group allows.
inline int WithinQuota(int64_t cores) {
  int64_t quota = 0, period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0)
    cores = std::min(cores, (quota + period - 1) / period);
  return std::max<int64_t>(cores, 1);
}

/// The cores that this process may use, by its affinity and that quota.
inline int UsableCores() {
  cpu_set_t allowed;
  return WithinQuota(sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? CPU_COUNT(&allowed)
                         : std::thread::hardware_concurrency());
}

/// One for each usable core, unless fewer are `asked` for. With `$DETFUSE_OVERSUBSCRIBE`, or more.
inline int ThreadsFor(int asked) {
  if (asked <= 0) return UsableCores();
  const char* more = std::getenv("DETFUSE_OVERSUBSCRIBE");
  return asked == 1 || (more && *more) ? asked : std::min(asked, UsableCores());
}

/// Calls `body(i)` for each i below `count`, on at most `threads` threads; 0 means one a core.
template <class Body>
void ParallelFor(int64_t count, int threads, const Body& body) {
  if (threads <= 0) threads = UsableCores();
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) body(i);
  };
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < std::min<int64_t>(threads, count); ++i) helpers.push_back(std::async(work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace detfuse
