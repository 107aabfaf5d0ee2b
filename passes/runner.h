// Runs passes, and owns what surrounds each: verification, dumps and timing.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "passes/passes.h"

namespace detfuse {

/// The context as the passes left it, with which lowering goes on.
struct PassReport : PassContext {
  std::vector<std::pair<std::string, double>> milliseconds = {};  // For each pass that ran.
};

/// Sees the graph after each pass, before it is verified.
using PassObserver = std::function<void(const std::string& pass, const Graph& graph)>;

/// An observer that leaves the last graph in `kept`.
inline PassObserver KeepLast(Graph& kept) {
  return [&kept](const std::string&, const Graph& graph) { kept = graph.Clone(); };
}

/// The passes that take `graph` to lanes. A graph that is already fused keeps its groups, unless
/// the options ask for something else.
std::vector<std::string> DefaultPipeline(const Graph& graph, const PassOptions& options);

StatusOr<PassReport> RunPasses(Graph& graph, const std::vector<std::string>& names,
                               const PassOptions& options, Target target = {},
                               const PassObserver& observe = {});

}  // namespace detfuse
