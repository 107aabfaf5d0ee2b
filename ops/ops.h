// The table of ops. Each is defined once, in the file of its family.
#pragma once

#include "ir/graph.h"

namespace detfuse {

const OpTable& Ops();

/// `name` must be in the table.
inline const OpDef& Op(std::string_view name) { return Ops().find(name)->second; }

std::vector<OpDef> PointwiseOps();
std::vector<OpDef> ViewOps();
std::vector<OpDef> WindowOps();
std::vector<OpDef> RoiOps();

/// The axis of a pointwise node's result that axis 0 of one of its operands runs along.
int FirstAxis(const Node& node, int operand);

/// For shape rules: `operand`, called `role` in the message, must be a float tensor of this rank.
Status CheckFloat(const Node& operand, std::string_view role, int rank);

/// For shape rules: a list attribute must have `count` entries from `least` to `kMaxExtent`.
Status CheckList(const Node& node, const std::string& name, size_t count, int64_t least);

}  // namespace detfuse
