// The invariants of a graph:
//  - Inputs come first, and every operand is defined before its use.
//  - Inputs have distinct names, and so have outputs, of which there is at least one.
//  - A node's operands and attributes satisfy its op, and its shape is the one the op infers.
//  - Every symbol is an extent of an input or of an earlier opaque node, a definition or an earlier
//    count, and no shape is past the size limits.
//  - Each stage of a group is a consecutive run of pointwise ops, samplers and at most one anchor.
//    Its lanes are powers of two up to 16. An op that defines a count is alone in its stage.
#pragma once

#include "ir/graph.h"

namespace detfuse {

/// Checks the rank, the extents and how complex they are. It also fails if `valid` is a no.
Status CheckShapeLimits(const Shape& shape, Decision& valid);

/// Checks one node against its op. Errors name the node.
StatusOr<Shape> InferShape(const Node& node);
/// Also checks its stated shape, and returns the conditions that only a call can check.
StatusOr<std::vector<Condition>> Verify(const Node& node);

/// Checks every invariant, and returns the conditions that only a call can check. A failure sets
/// `culprit` to the node at fault, or to null if the outputs are. The graph's definitions come
/// first.
StatusOr<std::vector<Condition>> Verify(const Graph& graph, const Node** culprit = nullptr);

/// The counts of a graph. It moves each of the graph's `conditions` that holds a count to the last
/// such count, or drops it if it holds for every value.
std::vector<Count> TakeCounts(const Graph& graph, std::vector<Condition>& conditions);

/// For whatever computes a graph.
Status CheckNoOpaque(const Graph& graph);

/// For a model as it is read. Passes may add more.
Status CheckNodeCount(size_t count);

/// Verifies a graph after each change to it. An op is not held to its shape rule again if one with
/// the same types and attributes has passed.
class Reverifier {
 public:
  Status Verify(const Graph& graph);

 private:
  absl::flat_hash_set<size_t> passed_;  // Hashes.
};

}  // namespace detfuse
