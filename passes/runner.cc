#include "passes/runner.h"

#include <algorithm>

#include "ir/verifier.h"
#include "runtime/stopwatch.h"

namespace detfuse {
namespace {

struct Pass {
  std::string_view name;
  Status (*run)(Graph&, PassContext&);
  bool keeps_groups = false;
};

constexpr Pass kPasses[] = {
    {"fold-constants", FoldConstants},
    {"cse", EliminateCommonSubexpressions},
    {"dce", EliminateDeadCode, true},
    {"fold-batch-norm", FoldBatchNorm},
    {"precision", AssignPrecision},
    {"layout", AssignLayouts},
    {"fuse", Fuse},
    {"lanes", ChooseLanes, true},
};

}  // namespace

std::vector<std::string> DefaultPipeline(const Graph& graph, const PassOptions& options) {
  const auto grouped = [](const Node& node) { return node.group != nullptr; };
  const auto settled = [](const Node& node) { return node.group || !node.computed(); };
  if (std::ranges::any_of(graph.nodes, grouped) && std::ranges::all_of(graph.nodes, settled) &&
      options.fuse && options.precision == Precision::kFp32 && !options.native_edges) {
    return {"dce", "lanes"};
  }
  // Batch-norm folding and layout count uses, so dead code goes before each.
  std::vector<std::string> names = {"fold-constants",
                                    "cse",
                                    "dce",
                                    "fold-batch-norm",
                                    "dce",
                                    "precision",
                                    "dce",
                                    "layout",
                                    "dce",
                                    "fuse",
                                    "lanes"};
  if (!options.fuse) std::erase(names, "fold-batch-norm");
  return names;
}

StatusOr<PassReport> RunPasses(Graph& graph, const std::vector<std::string>& names,
                               const PassOptions& options, const PassObserver& observe) {
  RETURN_IF_ERROR(Verify(graph).status());
  PassReport report;
  PassContext context{options};
  for (const std::string& name : names) {
    const Pass* pass = std::ranges::find(kPasses, name, &Pass::name);
    if (pass == std::end(kPasses)) {
      return Invalid("there is no pass ", Quoted(name), "; there are ",
                     Join(kPasses, ", ", [](const Pass& known) { return known.name; }));
    }
    if (!pass->keeps_groups) {
      for (Node& node : graph.nodes) node.group = nullptr;
    }
    const Stopwatch stopwatch;
    RETURN_IF_ERROR(Annotate(pass->run(graph, context), Cat("pass ", name)));
    report.milliseconds.emplace_back(name, stopwatch.Milliseconds());
    if (observe) observe(name, graph);
    if (const Status status = Verify(graph).status(); !status.ok()) {
      return absl::InternalError(Cat("pass ", name, " broke the graph: ", status.message()));
    }
  }
  report.refusals = std::move(context.refusals);
  return report;
}

}  // namespace detfuse
