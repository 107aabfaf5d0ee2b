// Divides a model between plans and the host that runs the rest.
//
// The host imports its whole model as one graph, with `opaque` nodes for what the IR cannot
// compute, and says which values are its tensors and which operator makes each. The nodes of an
// operator should read only those of its operands, so views are not folded until a part is made.
#pragma once

#include <functional>

#include "passes/extractor.h"

namespace detfuse {

enum class Role {
  kHost,   // Only the host can run it.
  kLight,  // A plan can, and does when that costs no hand-over.
  kHeavy,  // It is worth a plan by itself.
};

struct Vertex {
  Role role = Role::kHost;
  std::vector<size_t> operands;  // Earlier vertices.
  int level = 0;                 // How many plans must have run before it.
  bool inside = false;           // Whether the plan of its level holds it.
};

/// Sets each vertex's level, as early as can be. The plan of a level holds its heavy vertices and
/// the light ones that follow from them there, so no plan needs a result of its own by way of the
/// host. Any other light vertex may run on either side.
void AssignLevels(std::vector<Vertex>& vertices);

/// One that no operator makes is an input of the model, or a weight if its value is a constant.
struct HostTensor {
  std::string name;                   // Of the ports that pass it.
  const Node* value = nullptr;        // Null if the IR has no type for it. Tensors may share one.
  Layout layout = Layout::kRowMajor;  // As the host holds it.
  bool wanted = false;                // Whether it is a result of the model.
  bool replaceable = false;           // A weight that only its readers' own part may hold.
};

struct HostOperator {
  Role role = Role::kHost;
  std::vector<size_t> operands = {}, results = {};  // Tensors.
  bool measures = false;                            // Whether it reads extents and no elements.
  std::vector<Condition> guards = {};               // Under which the host agrees with the IR.
  /// If it is given, why the operator is the host's where a part would have to find its count.
  std::string keeps_count = {};
  /// How many of the last operands the host hands to a part only if other operators read them too.
  size_t hidden = 0;
};

struct Part {
  int level = 0;  // It runs after the host's operators of this level, and before later ones.
  std::vector<size_t> operators;
  std::vector<size_t> inputs, outputs;  // The tensor of each port.
  std::vector<size_t> worked_out;       // Lists of sizes that it reads, but needs no port for.
  Shape sizes;  // After the inputs, each of these is passed as the extent of a `u8[0,size]`.
  /// Its symbols are extents of its own inputs, definitions, and the counts that it finds itself. A
  /// map that passes only between parts is channels-last.
  Graph graph;
  /// A call that breaks one must be the host's. They hold no counts, and the first may define
  /// sizes.
  std::vector<Condition> guards;
};

struct HostModel {
  std::vector<HostTensor> tensors;
  std::vector<HostOperator> operators;  // Each after those that make its operands.
  /// Symbols that are taken to be numbers or expressions of the others, as the host checks.
  Substitution solved = {};
  /// Whether the host gives each operator to one runner, and hands a part only what those read. If
  /// not, a light operator outside all parts is repeated by each that needs it, a part may ask for
  /// `sizes`, and an operator runs only if its results are needed or it has none.
  bool exclusive = true;
  /// May refuse a part, whose operators are then the host's.
  std::function<bool(Part&)> accept = nullptr;
};

struct Partition {
  struct Place {
    int level = 0;        // How many levels of parts must have run before it.
    bool on_host = true;  // Whether the host must run it.
    std::string reason;   // Why its part could not hold it.
  };

  std::vector<Part> parts;    // In an order in which they can run.
  std::vector<Place> places;  // For each operator.
};

/// Fails only if the model's places are out of range or order.
StatusOr<Partition> PartitionGraph(const Graph& graph, HostModel model);

}  // namespace detfuse
