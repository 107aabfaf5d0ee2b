// `bench --profile`: each kernel's time, beside the work that it does.
#pragma once

#include "runtime/executable.h"
#include "tools/debug/work.h"
#include "tools/json.h"

namespace detfuse {

class Profile {
 public:
  /// Adds a sample for each step of a run.
  StepHook Hook(const std::vector<Count>& counts);
  void Clear() { rows_.clear(); }

  Json ToJson() const;
  std::string ToTable() const;

  Graph fused;  // The plan's. Without it there are times alone.

 private:
  struct Row : StepWork {
    std::string name;
    std::vector<std::string> ops;
    std::vector<double> samples = {};
  };

  std::map<const Step*, Row> rows_;
};

}  // namespace detfuse
