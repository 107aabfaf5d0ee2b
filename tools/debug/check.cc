#include "tools/debug/check.h"

#include <cmath>
#include <ranges>

#include "ops/roi_align.h"
#include "tools/debug/ties.h"

namespace detfuse {
namespace {

// What each node of the fused graph should hold. If the passes changed the answer, that is the
// model's own value wherever a label tells which: the last node of a label has the label's value,
// unless it is a conv, into which a later scale may have been folded.
StatusOr<NodeMap<Tensor>> References(const Job& job, const Graph& fused,
                                     const std::vector<Tensor>& converted, Follower& follower) {
  const Graph& model = job.model;
  const int threads = job.options.threads;
  const double tolerance = SettledTolerance(model, job.options.precision);
  NodeMap<Tensor> values;
  std::map<std::string, Tensor> labelled;
  const auto by_node = [&](const Node& node, const Tensor& value) { values[&node] = value; };
  std::set<std::string> poolers;
  for (const Node& node : fused.nodes) {
    if (node.is(op::kRoiAlign) && !node.get(attr::kScales).empty()) poolers.insert(LabelOf(node));
  }
  const auto by_label = [&](const Node& node, const Tensor& value) {
    labelled[LabelOf(node)] = value;
    // A merged pooler has the label of one link of a chain of `where`, and the value of the last.
    for (const Node* link = &node; AssignsPooled(*link); link = link->operands[2]) {
      for (const std::string& label : {LabelOf(*link), LabelOf(*link->operands[1])}) {
        if (poolers.contains(label)) labelled[label] = value;
      }
    }
  };
  ASSIGN_OR_RETURN(const Results expected,
                   Follower(follower).Run(model, job.inputs, threads, by_label));
  ASSIGN_OR_RETURN(const Results passed, follower.Run(fused, converted, threads, by_node));
  ASSIGN_OR_RETURN(const std::string wrong, DescribeWrong(model, passed, expected, tolerance));
  labelled.erase("");
  if (wrong.empty()) labelled.clear();
  for (const Node& node : std::views::reverse(fused.nodes)) {
    const auto own =
        node.computed() ? labelled.extract(LabelOf(node)) : decltype(labelled)::node_type();
    if (own && !node.has(kConvolves) && own.mapped().shape == values[&node].shape &&
        IsFloat(own.mapped().dtype) == IsFloat(node.type.dtype))
      values[&node] = own.mapped();
  }
  for (size_t i = 0; i < fused.outputs.size(); ++i)
    values[fused.outputs[i].value] = expected.outputs[i];
  return values;
}

}  // namespace

StatusOr<std::vector<Difference>> CompareOutputs(const Results& got, const Results& expected,
                                                 const std::vector<Tensor>& slack) {
  std::vector<Difference> worst(got.outputs.size());
  for (size_t i = 0; i < worst.size(); ++i) {
    ASSIGN_OR_RETURN(worst[i], Compare(got.outputs[i], expected.outputs[i],
                                       slack.empty() ? nullptr : &slack[i]));
  }
  return worst;
}

StatusOr<std::string> DescribeWrong(const Graph& model, const Results& got, const Results& expected,
                                    double tolerance, const std::vector<Tensor>& slack) {
  ASSIGN_OR_RETURN(const auto worst, CompareOutputs(got, expected, slack));
  for (size_t i = 0; i < worst.size(); ++i) {
    if (worst[i].error <= tolerance) continue;
    return Cat("output ", Quoted(model.outputs[i].name), " leaves ref: its ", worst[i],
               std::isinf(worst[i].error) ? "" : Cat("; ", tolerance, " is allowed"));
  }
  return "";
}

StatusOr<std::string> FindWrongKernel(Job job) {
  ASSIGN_OR_RETURN(const Evidence evidence, GatherEvidence(job));
  auto& [flags, model, inputs, device, options, selected] = job;
  Graph fused;
  options.observe = KeepLast(fused);
  options.dumps = false;
  ASSIGN_OR_RETURN(Compiled compiled, Compile(model, options));
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, compiled.plan, inputs));
  const double tolerance = SettledTolerance(model, options.precision);
  Follower follower(evidence, tolerance);
  ASSIGN_OR_RETURN(const NodeMap<Tensor> references, References(job, fused, call.inputs, follower));
  const std::vector<Count> counts = compiled.plan.counts;
  const Nodes nodes = fused.AllNodes();
  std::string found;
  const auto inspect = [&](Execution& execution, const Step& step, const Bindings& bindings,
                           const Work& run) -> Status {
    RETURN_IF_ERROR(run());
    ASSIGN_OR_RETURN(const Bindings sizes, WithTrueCounts(execution, counts, bindings));
    for (const auto& [position, region] : step.computes) {
      if (!region || !found.empty()) continue;
      const Node& node = *nodes[position];
      ASSIGN_OR_RETURN(const Tensor stored, execution.Download(Evaluate(*region, sizes)));
      ASSIGN_OR_RETURN(const Tensor wanted,
                       follower.doubts.Nearest(node, references.at(&node), stored));
      ASSIGN_OR_RETURN(const Difference worst, Compare(stored, wanted));
      if (worst.error <= tolerance) continue;
      found = Cat("The first kernel to leave ref is ", step.name, " (", Join(step.ops, ", "), ")",
                  step.sources.empty() ? "" : Cat(", from ", Join(step.sources, ", ", Quoted)),
                  ":\n  in the result of ", node, ", the ", worst);
    }
    return {};
  };
  RETURN_IF_ERROR(RunPlan(device, flags, std::move(compiled.plan), inputs, inspect).status());
  if (!found.empty()) return found;
  return "No kernel leaves ref when they run one at a time, so look at their order and shared "
         "memory.";
}

std::string Diagnose(const Job& job, const Results& got, const Results& expected) {
  constexpr int kRuns = 3;  // The model may be large.
  const StatusOr<std::string> kernel = FindWrongKernel(job);
  std::string text = Cat(
      "\n", kernel.ok() ? *kernel : Cat("No kernel could be named: ", kernel.status().message()),
      "\n");
  const PrecisionReport precision = CheckPrecision(job, expected).value_or(PrecisionReport());
  text += precision.text;
  if (precision.left_range) return text.substr(0, text.size() - 1);
  const auto slack = RoundingSlack(job, expected, kRuns).value_or(std::vector<Tensor>());
  const auto wrong = DescribeWrong(job.model, got, expected,
                                   SettledTolerance(job.model, job.options.precision), slack);
  if (wrong.ok() && wrong->empty())
    return text + "Rounding at this precision can explain it: the model magnifies small errors.";
  return text +
         "`detfuse bisect` finds the rewrite at fault, and `detfuse reduce` shrinks the model.";
}

}  // namespace detfuse
