#include "passes/runner.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "base/stopwatch.h"
#include "ir/verifier.h"

namespace detfuse {
namespace {

struct Pass {
  std::string_view name;
  Status (*run)(Graph&, PassContext&);
  bool keeps_stages = false;
};

constexpr Pass kPasses[] = {
    {"pyramid", MergePyramids},
    {"decompose", Decompose},
    {"widen", Widen},
    {"lower-matmul", LowerMatMul},
    {"integer-convs", MakeIntegerConvs},
    {"fold-constants", FoldConstants},
    {"cse", EliminateCommonSubexpressions},
    {"dce", EliminateDeadCode, true},
    {"limit-selections", LimitSelections},
    {"absorb-operands", AbsorbOperands},
    {"move-views", MoveViews},
    {"fold-batch-norm", FoldBatchNorm},
    {"sibling-convs", MergeSiblingConvs},
    {"keep-bytes", KeepBytes},
    {"precision", AssignPrecision},
    {"layout", AssignLayouts},
    {"fuse", Fuse, true},
    {"lanes", ChooseLanes, true},
};

}  // namespace

std::vector<std::string> DefaultPipeline(const Graph& graph, const PassOptions& options) {
  const auto placed = [](const Node& node) { return node.stage || !node.computed(); };
  if (!graph.Groups().empty() && std::ranges::all_of(graph.nodes, placed) && options.fuse &&
      options.precision == Precision::kFp32 && !options.native_edges && options.exclude.empty() &&
      options.disable.empty() && options.keep_fp32.empty() && !options.limits_rewrites() &&
      !graph.excess_precision) {
    return {"dce", "lanes"};
  }
  const bool bytes = std::ranges::any_of(
      graph.nodes, [](const Node& node) { return node.is(op::kDequantize, op::kIntegerConv); });
  // Most passes count uses, so dead code goes before each. Moved views leave constants to fold.
  const std::string fusing =
      Cat("limit-selections absorb-operands move-views fold-constants cse dce fold-batch-norm dce "
          "sibling-convs ",
          bytes ? "keep-bytes " : "");
  return absl::StrSplit(
      Cat("pyramid decompose ", graph.excess_precision ? "widen " : "", "lower-matmul ",
          bytes ? "integer-convs " : "", "fold-constants cse dce ", options.fuse ? fusing : "",
          "precision dce layout dce fuse lanes"),
      ' ');
}

StatusOr<PassReport> RunPasses(Graph& graph, const std::vector<std::string>& names,
                               const PassOptions& options, Target target,
                               const PassObserver& observe) {
  RETURN_IF_ERROR(CheckNoOpaque(graph));
  Reverifier verifier;
  RETURN_IF_ERROR(verifier.Verify(graph));
  PassReport context{{options, std::move(target)}};
  ASSIGN_OR_RETURN(context.choices, Choices::Resolve(graph, options));
  context.quantises =
      std::ranges::any_of(graph.nodes, [](const Node& node) { return node.is(op::kQuantize); });
  for (const std::string& name : names) {
    const Pass* pass = std::ranges::find(kPasses, name, &Pass::name);
    if (pass == std::end(kPasses)) {
      return InvalidArgumentError(
          "there is no pass ", Quoted(name), "; there are ",
          Join(kPasses, ", ", [](const Pass& known) { return known.name; }));
    }
    if (!pass->keeps_stages) {
      for (Node& node : graph.nodes) node.stage = nullptr;
    }
    const Stopwatch stopwatch;
    RETURN_IF_ERROR(Annotate(pass->run(graph, context), Cat("pass ", name)));
    context.milliseconds.emplace_back(name, stopwatch.Milliseconds());
    if (observe) observe(name, graph);
    if (const Status status = verifier.Verify(graph); !status.ok()) {
      return InternalError("pass ", name, " broke the graph: ", status.message());
    }
  }
  return context;
}

}  // namespace detfuse
