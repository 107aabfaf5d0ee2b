// Which of the target's kernel families computes a stage.
#pragma once

#include "passes/analysis/context.h"

namespace detfuse {

/// The family of `stage`, whose `nodes` are as a `Family` takes them. The first call chooses the
/// fastest that can and may compute them, unless a text has stated one that does. Each that is
/// passed over gets a refusal.
StatusOr<const Family*> ResolveFamily(const std::shared_ptr<Stage>& stage, const Nodes& nodes,
                                      PassContext& context);

/// The same for every stage. One may have been written by hand, or fused for another target.
Status ResolveFamilies(const Graph& graph, PassContext& context);

/// For passes that run before that choice: whether a `wanted` family could be chosen for `anchor`.
bool CouldChoose(const PassContext& context, const Node& anchor,
                 const std::function<bool(const Family&)>& wanted);

}  // namespace detfuse
