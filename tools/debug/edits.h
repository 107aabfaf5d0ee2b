// Ways to make a case smaller or plainer. Each leaves it for `Resolve` to check.
#pragma once

#include "tools/debug/case.h"

namespace detfuse {

/// Changes a copy of the case that it was made for. Nodes are known by their names, which must be
/// distinct.
using Edit = std::function<Status(Case&)>;
using Edits = std::vector<Edit>;

inline Node& NodeNamed(Graph& model, const std::string& name) {
  return *std::ranges::find(model.nodes, name, &Node::name);
}

/// Removes what nothing needs and works out the shapes again. Fails if the model is not valid.
Status Resolve(Case& subject);

/// Drops the last `count` ops. What they read becomes the outputs.
Status DropLastOps(int count, Case& subject);
/// Drops the first `count` ops. What the others read of them becomes inputs, with its values.
Status DropFirstOps(int count, Case& subject);

/// Each lists the edits of one kind, the boldest first.
Edits OutputEdits(const Case& subject);
Edits OpEdits(const Case& subject);
Edits ShapeEdits(const Case& subject);
Edits AttributeEdits(const Case& subject);
Edits ValueEdits(const Case& subject);
Edits CallEdits(const Case& subject);

/// Gives the nodes short names and no sources.
Status Anonymize(Case& subject);

}  // namespace detfuse
