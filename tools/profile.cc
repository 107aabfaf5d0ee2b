#include "tools/profile.h"

#include "absl/strings/str_format.h"
#include "ops/ops.h"
#include "passes/analysis/schedule.h"
#include "tools/job.h"

namespace detfuse {
namespace {

double Elements(const Shape& shape, const Bindings& bindings) {
  return Product(shape).Evaluate(bindings);
}

// Of the op as it is defined, whatever a kernel saves. A multiply and an add are two.
double Flops(const Node& node, const Bindings& bindings) {
  const double results = Elements(node.type.shape, bindings);
  if (node.is(op::kBatchedConv))
    return 2 * results * Elements({node.operands[1]->type.shape[1]}, bindings);
  if (node.has(kConvolves)) {
    const Shape& map = (node.is(op::kConvTranspose) ? node.data() : node).type.shape;
    return 2 * Elements({map[0], map[2], map[3]}, bindings) *
           Elements(node.operands[1]->type.shape, bindings);
  }
  if (node.is(op::kRoiAlign)) {
    const int64_t ratio = node.get(attr::kRatio);
    return results * 8 * (ratio > 0 ? ratio * ratio : 4);  // An adaptive one counts as 2.
  }
  if (node.has(kPools)) return results * Elements(ToShape(node.get(attr::kKernel)), bindings);
  if (node.is(OpKind::kAnchor)) return Elements(node.data().type.shape, bindings);
  return node.is(OpKind::kPointwise) && !node.is(op::kCopy) ? results : 0;
}

}  // namespace

Profile::Row Profile::Describe(const Step& step, const Bindings& bindings) const {
  Row row{step.name, step.ops};
  std::set<const Node*> seen;
  const auto move = [&](const Node& value) {
    row.bytes += Elements(value.type.shape, bindings) * SizeOf(value.type.dtype);
  };
  for (const auto& [position, region] : step.computes) {
    const Node& node = *std::next(fused.nodes.begin(), position);
    row.flops += Flops(node, bindings);
    if (node.has(kConvolves) && !IsFloat(node.data().type.dtype))
      row.integer_flops += Flops(node, bindings);
    for (const Node* operand : node.operands) {
      if (!IsLiteral(*operand) && seen.insert(operand).second) move(*operand);
    }
    seen.insert(&node);
    if (region) move(node);
  }
  return row;
}

StepHook Profile::Hook(const std::vector<Count>& counts) {
  return [this, counts](Execution& execution, const Step& step, const Bindings& bindings,
                        const Work& run) -> Status {
    ASSIGN_OR_RETURN(const double milliseconds, execution.Time(run, false));
    if (!rows_.contains(&step)) {
      ASSIGN_OR_RETURN(const Bindings sizes, WithTrueCounts(execution, counts, bindings));
      rows_[&step] = Describe(step, sizes);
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
