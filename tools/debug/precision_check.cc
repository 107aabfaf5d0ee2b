// Tells whether a run is wrong because values were narrowed, and which nodes to keep in fp32.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "passes/analysis/narrowing.h"
#include "tools/debug/check.h"
#include "tools/debug/ties.h"

namespace detfuse {
namespace {

using Labels = std::vector<std::string>;

struct Excursions {
  std::string first;  // In words.
  Labels labels;      // Of the ops that give such values.
};

// Nothing is rounded, so that each magnitude is the true one.
StatusOr<Excursions> FindExcursions(const Graph& model, const CompileOptions& options,
                                    const std::vector<Tensor>& inputs) {
  Graph graph = model.Clone();
  RETURN_IF_ERROR(Optimize(graph, {}, options));
  graph.excess_precision = true;
  std::vector<Tensor> given = inputs;
  for (auto input = given.begin(); const Port& port : graph.InputPorts()) {
    ASSIGN_OR_RETURN(*input, Convert(*input, port.type.dtype));
    ++input;
  }
  std::set<std::string> ops;
  for (const Node& node : model.nodes) {
    if (!node.leaf()) ops.insert(LabelOf(node));
  }
  Excursions found;
  const auto inspect = [&](const Node& node, const Tensor& value) {
    if (node.type.dtype != DType::kF16 || !node.computed() || node.is(op::kCast)) return;
    const float largest = LargestMagnitude(value);
    const bool overflows = largest > kLargestHalf;
    if (!overflows && (largest == 0 || largest >= kLeastHalf)) return;
    const std::string& label = NearestLabel(node);
    if (!label.empty() && ops.erase(label) > 0) found.labels.push_back(label);
    if (!found.first.empty()) return;
    found.first = Cat("The values of ", Quoted(label), overflows ? " overflow" : " underflow",
                      " f16: the largest is ", absl::StrFormat("%.3g", largest), ", and f16 ",
                      overflows ? "ends at 65504" : "loses digits below 6.1e-05", ".\n");
  };
  RETURN_IF_ERROR(Interpret(graph, given, options.threads, {.after = inspect}).status());
  return found;
}

Labels AnchorsOf(const Graph& model) {
  Labels labels;
  std::set<std::string> seen = {""};
  for (const Node& node : model.nodes) {
    const bool becomes_one = node.is(OpKind::kComposite) && !node.has(kActivates);
    if ((node.is(OpKind::kAnchor) || becomes_one) && seen.insert(LabelOf(node)).second)
      labels.push_back(LabelOf(node));
  }
  return labels;
}

// Cuts `labels` from the end, and then from the start, for as long as they suffice.
void Shorten(Labels& labels, const std::function<bool(const Labels&)>& suffice) {
  for (int side = 0; side < 2; ++side) {
    for (size_t too_few = 0; too_few + 1 < labels.size();) {
      const size_t count = (too_few + labels.size()) / 2;
      if (suffice({labels.begin(), labels.begin() + count})) {
        labels.resize(count);
      } else {
        too_few = count;
      }
    }
    std::ranges::reverse(labels);
  }
}

// Patterns for `chosen`, which match no other of `all`. Names that start alike may share one.
Labels Abbreviate(const Labels& chosen, Labels all) {
  std::erase_if(all, [&](const std::string& label) { return Contains(chosen, label); });
  Labels patterns;
  for (std::string pattern : chosen) {
    for (size_t end = 0; (end = pattern.find_first_of("./_*?[\\", end)) != std::string::npos;) {
      const std::string stem = pattern.substr(0, ++end);
      if (stem.find_first_of("*?[\\") != std::string::npos) break;
      const auto shares = [&](const std::string& label) { return label.starts_with(stem); };
      if (std::ranges::none_of(all, shares) && std::ranges::count_if(chosen, shares) > 1)
        pattern = stem + "*";
    }
    if (!Contains(patterns, pattern)) patterns.push_back(pattern);
  }
  return patterns;
}

}  // namespace

StatusOr<PrecisionReport> CheckPrecision(Job job, const Results& expected) {
  auto& [flags, model, inputs, device, options, selected] = job;
  const bool narrows = options.precision != Precision::kFp32 || model.excess_precision;
  if (options.cpu || !narrows) return PrecisionReport();
  options.dumps = false;
  ASSIGN_OR_RETURN(const Excursions excursions, FindExcursions(model, options, inputs));

  const auto error_with = [&](const Labels& more) -> StatusOr<double> {
    Job trial = job;
    Labels& kept = trial.options.keep_fp32;
    for (const Labels* labels : {&excursions.labels, &more})
      kept.insert(kept.end(), labels->begin(), labels->end());
    ASSIGN_OR_RETURN(Compiled compiled, Compile(model, trial.options));
    ASSIGN_OR_RETURN(const Results got, RunPlan(device, flags, std::move(compiled.plan), inputs));
    Results settled = expected;
    RETURN_IF_ERROR(SettleTies(trial, got, settled).status());
    ASSIGN_OR_RETURN(const std::vector<Difference> worst, CompareOutputs(got, settled));
    return std::ranges::max(worst, {}, &Difference::error).error;
  };
  // Half of the tolerance is left for other inputs.
  const double goal = SettledTolerance(model, options.precision) / 2;
  const auto suffice = [&](const Labels& more) { return error_with(more).value_or(1) <= goal; };

  PrecisionReport report{excursions.first};
  report.left_range = !excursions.labels.empty() && suffice({});
  Labels anchors;
  if (!report.left_range) {
    anchors = AnchorsOf(model);
    if (anchors.empty() || !suffice(anchors)) return report;
    Shorten(anchors, suffice);
    anchors = Abbreviate(anchors, AnchorsOf(model));
    report.left_range = !excursions.first.empty();
  }
  ASSIGN_OR_RETURN(const double error, error_with(anchors));
  std::vector<std::string> words;
  for (const Labels* labels : {&excursions.labels, &std::as_const(anchors)}) {
    for (const std::string& label : *labels) words.push_back("--keep-fp32=" + label);
  }
  report.text += Cat(excursions.first.empty() ? "No value leaves its type's range. " : "",
                     "The error falls to ", absl::StrFormat("%.2g", error),
                     " with: ", ShellCommand(words), "\n");
  return report;
}

}  // namespace detfuse
