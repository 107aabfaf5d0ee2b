#include "passes/passes.h"

namespace detfuse {

Status EliminateDeadCode(Graph& graph, PassContext&) {
  graph.RemoveDeadNodes();
  return {};
}

}  // namespace detfuse
