// First-use validation: a kernel that has never run on this machine is kept out of use until it has
// matched a proven one.
#pragma once

#include <functional>
#include <mutex>

#include "base/file.h"
#include "runtime/cuda/gpu.h"
#include "runtime/plan.h"

namespace detfuse {

class GpuExecutable;
class TestRun;

class Validation {
 public:
  struct Options {
    Path cache;  // Its `checks` hold the verdicts. Without it, each executable reaches its own.
    std::function<void(const std::string&)> warn = [](const std::string&) {};
  };

  explicit Validation(Options options) : options_(std::move(options)) {}

  /// Why an unproven variant may not run, or "". The first call makes a test run on `stream`,
  /// unless a verdict is on record. Under capture there can be none, and the question stays open.
  std::string FallbackReason(const GpuExecutable& executable, const Step& step,
                             const Variant& variant, const Bindings& bindings, cu::Stream stream,
                             bool capturing);

  /// Checks any variant in `test` and, if it passes, calls `more`, which may launch it too. One
  /// that has failed before is refused unlaunched, and one that faults or hangs now is from then
  /// on.
  Status Examine(const TestRun& test, const Variant& variant,
                 const std::function<Status()>& more) const;

 private:
  struct Case {
    std::optional<std::string> verdict;
    int64_t tiles = 0;  // The most that it has passed with, if that left the verdict open.
    bool warned = false;
  };

  Options options_;
  std::mutex mutex_;
  std::unordered_map<const Variant*, Case> cases_;
};

}  // namespace detfuse
