// When memory that is kept for reuse has gone unused for long enough.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace detfuse {

/// Counts the runs of the plans that share some memory. A moment is stale once some one plan has
/// run `kPatience` to twice as many times since. That counts requests, however many plans a model
/// is made of. Use it under a lock.
class RunClock {
 public:
  static constexpr int kPatience = 64;

  /// Each plan has one.
  struct Hand {
    int64_t runs = 0, period_began = 0;
  };

  void CountRun(Hand& plan) {
    ++now_;
    if (plan.runs++ % kPatience == 0)
      horizon_ = std::max(horizon_, std::exchange(plan.period_began, now_));
  }

  int64_t now() const { return now_; }
  /// Earlier moments are stale.
  int64_t horizon() const { return horizon_; }

 private:
  int64_t now_ = 0, horizon_ = 0;
};

}  // namespace detfuse
