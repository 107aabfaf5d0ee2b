// An `If` whose condition only a run can tell. A plan has no branches, so this is for the cases in
// which it can do without them.
#pragma once

#include "frontend/onnx/node.h"

namespace detfuse {

/// A branch that has been imported as though it were taken.
struct Branch {
  Nodes nodes;
  std::vector<Node*> results;
};

/// The results of the `If`. They are those of one branch, if that gives the other's empty results
/// whenever the other would be taken: exporters so guard NMS against having no boxes. Otherwise
/// both branches run and the condition chooses, provided that neither can fail when it is not
/// taken.
StatusOr<std::vector<Node*>> MergeBranches(ImportState& state, Node* condition, const Branch& then,
                                           const Branch& otherwise);

}  // namespace detfuse
