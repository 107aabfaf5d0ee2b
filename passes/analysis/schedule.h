// How one kernel walks its elements and memory. The lanes pass writes the outcome into the IR, and
// the back end prints it.
#pragma once

#include <functional>

#include "passes/analysis/lane_check.h"

namespace detfuse {

struct Access {
  const Node* value;
  int first_axis;  // The kernel's axis along which the value's axis 0 runs.
  View view;
  int lanes = 1;
  /// The sampler that reads it, if any. The view then has the value's own shape.
  const Node* sampler = nullptr;
  /// On the CPU, an access with one lane may have these along the schedule's second axis.
  int second_lanes = 1;
};

/// One of `GroupParts`: nodes that are computed together for each run, and their traffic.
struct Stage {
  Nodes nodes;
  Shape shape;  // At least one axis.
  std::vector<Access> loads, stores;

  /// Null if that operand of `node` is a literal or one of `nodes`.
  const Access* LoadOf(const Node& node, int operand) const;
};

/// A thread computes a run of neighbouring elements along one axis.
struct Schedule {
  Family family;
  const Node* anchor = nullptr;
  Stage prologue, body;
  std::vector<Stage> branches;

  int axis = 0;
  /// If some operand is contiguous along another axis, that axis; else `axis`.
  int second_axis = 0;
  int load_lanes = 1;
  int epilogue_lanes = 1;

  /// One for each operand of the anchor, with its own shape. A prologue's result has no address.
  std::vector<Access> anchor_loads;

  bool allows_guard = true;
  std::vector<Condition> guard;
  std::vector<std::string> narrowed;  // Why some access has fewer lanes than it might.

  const Shape& shape() const { return body.shape; }
  const Access& map() const { return anchor_loads[anchor->op->data_operand]; }
};

/// The view of a value, or null if it stays in registers.
using ViewOf = std::function<const View*(const Node*)>;

/// `nodes` is a group or a consecutive part of one.
Schedule MakeSchedule(Family family, const Nodes& nodes, const ViewOf& view_of,
                      const LaneLimits& limits);

/// The lanes with which a tiled conv can read `view`, its map or its filter.
Lanes GemmLanes(const Node& conv, const View& view, const LaneLimits& limits);

/// Whether a kernel holds this operand as a literal.
inline bool IsLiteral(const Node& node) {
  return node.is(OpKind::kConstant) && node.value.size() == 1;
}

}  // namespace detfuse
