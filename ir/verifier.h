// The invariants of a graph:
//  - Inputs come first, and every operand is defined before its use.
//  - Inputs have distinct names, and so have outputs, of which there is at least one.
//  - A node's operands and attributes satisfy its op, and its shape is the one the op infers.
//  - Nothing converts between integers and floats, and no shape is past the size limits.
//  - A group is a consecutive run: an optional anchor, then pointwise ops. Its lanes are powers
//    of two up to 8.
#pragma once

#include "ir/graph.h"

namespace detfuse {

/// Checks one node against its op. Errors name the node.
StatusOr<Shape> InferShape(const Node& node, Requirements& requirements);

/// Checks every invariant, and returns the conditions that only a call can check.
StatusOr<std::vector<Condition>> Verify(const Graph& graph);

}  // namespace detfuse
