#include "runtime/workspace_pool.h"

#include <gmock/gmock.h>

#include <list>

#include "base/host_memory.h"

namespace detfuse {
namespace {

class Pool : public testing::Test {
 protected:
  WorkspacePool& NewPlan() { return plans_.emplace_back(WorkspacePool::Key(this, this)); }

  StatusOr<WorkspacePool::Loan> Take(WorkspacePool& plan, int64_t wanted) {
    return plan.Take(wanted, {}, [&](int64_t bytes) -> StatusOr<HostMemory> {
      if (held_ + bytes > limit_) return UnavailableError("full");
      ++allocations_;
      held_ += bytes;
      return HostMemory(nullptr, [this, bytes](std::byte*) { held_ -= bytes; });
    });
  }
  void Run(WorkspacePool& plan, int64_t bytes, int times = 1) {
    for (int i = 0; i < times; ++i) plan.Return(*Take(plan, bytes));
  }

  int64_t held_ = 0, allocations_ = 0, limit_ = 1 << 20;
  std::list<WorkspacePool> plans_;
};

TEST_F(Pool, AModelOfManyPlansSettlesOnOneBlock) {
  for (int i = 0; i < 500; ++i) NewPlan();
  for (int request = 0; request < 3 * RunClock::kPatience; ++request) {
    for (WorkspacePool& plan : plans_) Run(plan, &plan == &plans_.front() ? 1000 : 10, 2);
  }
  EXPECT_EQ(allocations_, 1);
  plans_.clear();
  EXPECT_EQ(held_, 0);
}

TEST_F(Pool, ABurstsBlocksGoOnceRunsNoLongerOverlap) {
  WorkspacePool& plan = NewPlan();
  std::vector<WorkspacePool::Loan> burst(8);
  for (WorkspacePool::Loan& loan : burst) loan = *Take(plan, 100);
  for (WorkspacePool::Loan& loan : burst) plan.Return(std::move(loan));
  EXPECT_EQ(held_, 800);
  Run(plan, 100, 2 * RunClock::kPatience + 1);
  EXPECT_EQ(held_, 100);
  EXPECT_EQ(allocations_, 8);
}

TEST_F(Pool, RunsThatNeedNothingStillShrinkIt) {
  Run(NewPlan(), 1000);
  Run(NewPlan(), 0, 2 * RunClock::kPatience);
  EXPECT_EQ(held_, 0);
}

TEST_F(Pool, GrowsInFewStepsAndToTheLastByte) {
  WorkspacePool& plan = NewPlan();
  for (int bytes = 100; bytes <= 1000; ++bytes) Run(plan, bytes);
  EXPECT_LE(allocations_, 7);
  limit_ = held_ + 1;
  Run(plan, limit_);
  EXPECT_EQ(held_, limit_);
  EXPECT_EQ(Take(plan, limit_ + 1).status().message(), "the workspace: full");
}

}  // namespace
}  // namespace detfuse
