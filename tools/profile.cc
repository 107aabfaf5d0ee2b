#include "tools/profile.h"

#include "absl/strings/str_format.h"
#include "tools/job.h"

namespace detfuse {

StepHook Profile::Hook(const std::vector<Count>& counts) {
  return [this, counts](Execution& execution, const Step& step, const Bindings& bindings,
                        const Work& run) -> Status {
    ASSIGN_OR_RETURN(const double milliseconds, execution.Time(run, false));
    if (!rows_.contains(&step)) {
      ASSIGN_OR_RETURN(const Bindings sizes, WithTrueCounts(execution, counts, bindings));
      rows_[&step] = {WorkOf(fused, step, sizes), step.name, step.ops};
    }
    rows_[&step].samples.push_back(milliseconds);
    return {};
  };
}

Json Profile::ToJson() const {
  Json kernels = Json::array();
  for (const auto& [step, row] : rows_) {
    const double ms = Median(row.samples);
    const auto known = [&](double value) { return fused.nodes.empty() ? Json() : Json(value); };
    kernels.push_back({{"name", row.name},
                       {"ops", row.ops},
                       {"ms", ms},
                       {"min_ms", std::ranges::min(row.samples)},
                       {"flops", known(row.flops)},
                       {"integer_flops", known(row.integer_flops)},
                       {"bytes", known(row.bytes)},
                       {"gflops", known(row.flops / ms / 1e6)},
                       {"gbps", known(row.bytes / ms / 1e6)}});
  }
  return kernels;
}

std::string Profile::ToTable() const {
  if (rows_.empty()) return "";
  double total = 0;
  for (const auto& [step, row] : rows_) total += Median(row.samples);
  std::string text = absl::StrFormat("\n%-26s %10s %6s %9s %9s  %s\n", "Kernel", "ms", "Share",
                                     "GFLOP/s", "GB/s", "Ops");
  for (const auto& [step, row] : rows_) {
    const double ms = Median(row.samples);
    const auto rate = [&](double amount) {
      return fused.nodes.empty() ? "-" : absl::StrFormat("%.4g", amount / ms / 1e6);
    };
    absl::StrAppendFormat(&text, "%-26s %10.4f %5.1f%% %9s %9s  %s\n", row.name, ms,
                          100 * ms / total, rate(row.flops), rate(row.bytes), Join(row.ops, ", "));
  }
  return text;
}

}  // namespace detfuse
