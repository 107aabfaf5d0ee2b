// The loop of a pass that replaces nodes one at a time.
#pragma once

#include "ir/builder.h"
#include "ops/ops.h"

namespace detfuse {

/// `rule(builder, node)` returns the node's replacement, which it may build, or null.
template <class Rule>
Status RewriteEach(Graph& graph, const Rule& rule) {
  Status status;
  graph.Rewrite([&](Graph::Position node) -> Node* {
    Builder builder(graph, node);
    builder.set_source(LabelOf(*node));
    const StatusOr<Node*> replacement = rule(builder, *node);
    status.Update(replacement.status());
    return replacement.value_or(nullptr);
  });
  return status;
}

}  // namespace detfuse
