// The passes, one a file, in the order in which they run.
#pragma once

#include <vector>

#include "passes/decision.h"
#include "passes/options.h"

namespace detfuse {

struct PassContext {
  PassOptions options;
  std::vector<Refusal> refusals = {};
  int64_t rewrites = 0;

  /// A pass asks before each rewrite that it could do without.
  bool MayRewrite() { return rewrites++ < options.max_rewrites; }
};

/// Replaces pointwise ops and views of constants by their values.
Status FoldConstants(Graph& graph, PassContext& context);

/// Moves a constant scale and shift for each channel into the filter and bias of the conv before
/// it. That is batch norm, whether it is one op or spelled out in `mul` and `add`.
Status FoldBatchNorm(Graph& graph, PassContext& context);

/// Gives equal computations one node.
Status EliminateCommonSubexpressions(Graph& graph, PassContext& context);

/// Removes what no output depends on. Inputs stay.
Status EliminateDeadCode(Graph& graph, PassContext& context);

/// Narrows the fp32 maps and filters that anchors read to the working type. Boxes and edges keep
/// theirs.
Status AssignPrecision(Graph& graph, PassContext& context);

/// Makes the maps around anchors channels-last, and copies whatever a kernel cannot write straight
/// into the output or concat that wants it. Must follow `AssignPrecision`.
Status AssignLayouts(Graph& graph, PassContext& context);

/// Puts every computed node in a group, and gives each group a kernel family.
Status Fuse(Graph& graph, PassContext& context);

/// Chooses the lanes of groups that have none, and checks the others. Must follow `Fuse`.
Status ChooseLanes(Graph& graph, PassContext& context);

}  // namespace detfuse
