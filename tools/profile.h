// `bench --profile`: each kernel's time, beside the work that it does.
#pragma once

#include "ir/graph.h"
#include "runtime/executable.h"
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
  struct Row {
    std::string name;
    std::vector<std::string> ops;
    double flops = 0, integer_flops = 0, bytes = 0;
    std::vector<double> samples = {};
  };
  Row Describe(const Step& step, const Bindings& bindings) const;

  std::map<const Step*, Row> rows_;
};

}  // namespace detfuse
