// The parts of a group, and what makes them one kernel.
#pragma once

#include <functional>

#include "passes/analysis/decision.h"

namespace detfuse {

struct GroupParts {
  /// What comes before the anchor computes its map as it is read.
  Nodes prologue;
  /// The anchor, if there is one, and then its epilogue.
  Nodes body;
  /// Each is a `take_channels` of the anchor, and then an epilogue for those channels.
  std::vector<Nodes> branches;

  explicit GroupParts(const Nodes& nodes);
  const Node& lead() const { return *body[0]; }
};

/// Whether this family can compute `anchor`'s map as it reads it.
bool TakesPrologue(Family family, const Node& anchor);

/// Whether `node` takes channels of a conv that never shares a vector with those before them.
bool CanStartBranch(const Node& node);

/// Whether the parts can run as one kernel of this family. `is_stored` tells the values that are
/// read outside the group.
Decision CheckParts(const GroupParts& parts, Family family,
                    const std::function<bool(const Node*)>& is_stored);

}  // namespace detfuse
