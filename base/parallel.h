// A loop over host threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <vector>

#include "runtime/cpu/thread_pool.h"

namespace detfuse {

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
