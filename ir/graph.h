// The SSA graph. A node is also the one value that it defines.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/op.h"
#include "runtime/port.h"

namespace detfuse {

/// The most lanes of an aligned vector. A target whose vectors are whole registers states the
/// second number, however wide they are, so that no other target can mistake it for its own.
inline constexpr int kMaxLanes = 8, kWholeRegister = 16;

/// Shared by the consecutive nodes that one kernel family computes together. A group, which runs as
/// one kernel, is one stage or a chain of them.
struct Stage {
  std::string family;
  // The widest vectors, in elements, of the anchor's loads and of the epilogue's loads and stores.
  // 0 until they are chosen.
  int load_lanes = 0;
  int epilogue_lanes = 0;
  /// Whether it is in the group of the stage just before it, whose result it takes on the chip.
  bool chained = false;
};

struct Node {
  const OpDef* op = nullptr;
  std::vector<Node*> operands = {};
  Attributes attributes = {};  // Every attribute of the op.
  Type type = {};              // The op computes in fp32 or i64, and rounds to this.
  std::string name = {};       // An input's name; for other nodes a hint to the printer.
  std::string source = {};     // The model's node that this came from.
  Tensor value = {};           // Of a constant.
  std::shared_ptr<Stage> stage = {};

  template <std::same_as<OpId>... Ids>
  bool is(Ids... any) const {
    return ((op->name == any.name) || ...);
  }
  bool has(Trait trait) const { return (op->traits & trait) != 0; }
  bool is(OpKind kind) const { return op->kind == kind; }
  bool leaf() const { return is(OpKind::kInput) || is(OpKind::kConstant); }
  /// Whether a kernel writes this value.
  bool computed() const { return !leaf() && !is(OpKind::kView); }
  /// Whether any kernel of its shape can compute it, one element at a time.
  bool elementwise() const { return is(OpKind::kPointwise) || is(OpKind::kSampler); }
  /// Whether it defines a count.
  bool counts() const { return op->bound != nullptr; }
  /// Whether its type is a 16-bit float.
  bool narrow() const { return IsFloat(type.dtype) && type.dtype != DType::kF32; }
  const Node& data() const { return *operands[op->data_operand]; }
  template <class T>
  decltype(auto) get(const AttributeId<T>& attribute) const {
    return attributes.get(attribute);
  }
  /// Whether it is a view that has the type of its operand.
  bool keeps_type() const { return is(OpKind::kView) && !has(kConverts); }
  /// How many operands, from the data operand on, are an anchor's maps and filter, or factors.
  int count_maps() const {
    return has(kMultiplies) ? 2 : op->count_maps ? op->count_maps(*this) : is(OpKind::kAnchor);
  }
  std::span<Node*> maps() { return std::span(operands).subspan(op->data_operand, count_maps()); }
};

/// The model's name for a node, or else the text's.
inline const std::string& LabelOf(const Node& node) {
  return node.source.empty() ? node.name : node.source;
}

/// Its label or, if a pass added it without one, that of the nearest value before it.
const std::string& NearestLabel(const Node& node);

/// `conv "stem"`, for messages.
std::string ToString(const Node& node);

/// The symbols in a node's attributes.
std::set<std::string> AttributeSymbols(const Node& node);

/// For a node that `counts`. Without its requirements.
Count CountOf(const Node& node);

/// A name for a long expression of the inputs' extents, and of earlier such names.
struct Definition {
  std::string symbol;
  Dim value;
};

using Nodes = std::vector<const Node*>;
/// The nodes of each of its stages.
using Group = std::vector<Nodes>;

/// Visits `pending` and, breadth first, the operands of each node for which `visit` returns true.
/// A node is visited once for each way to it, unless `visit` refuses those that it has seen.
void WalkBack(Nodes pending, const auto& visit) {
  for (size_t i = 0; i < pending.size(); ++i) {
    if (const Node* node = pending[i]; visit(node))
      pending.insert(pending.end(), node->operands.begin(), node->operands.end());
  }
}

struct Output {
  std::string name;
  Node* value = nullptr;
};

template <class T>
using NodeMap = absl::flat_hash_map<const Node*, T>;
using NodeSet = absl::flat_hash_set<const Node*>;

struct Graph {
  using Position = std::list<Node>::iterator;

  std::string name = "main";
  std::list<Node> nodes;  // Inputs first, and every node after its operands.
  std::vector<Output> outputs;
  /// For each node of the imported model, the source of the nodes that do its work.
  std::map<std::string, std::string> sources;
  /// Whether only casts and outputs must round to a 16-bit type, so that other ops may keep fp32.
  bool excess_precision = false;
  std::vector<Definition> definitions;

  Graph() = default;
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;
  /// Shares the constants' elements.
  Graph Clone() const;

  Nodes AllNodes() const {
    return ListOf(nodes, [](const Node& node) { return &node; });
  }
  std::vector<Port> InputPorts() const;
  std::vector<Port> OutputPorts() const;
  std::vector<Count> Counts() const;
  /// How many operands and outputs name each node.
  NodeMap<int> CountUses() const;
  /// The nodes of each stage, in order.
  std::vector<Nodes> Stages() const;
  std::vector<Group> Groups() const;
  /// Removes what no output depends on, by its elements or by a count. Inputs stay.
  void RemoveDeadNodes();
};

inline int CountOps(const Graph& graph) {
  return graph.nodes.size() - std::ranges::count_if(graph.nodes, &Node::leaf);
}

/// The three ops that the IR itself defines. Their types are stated, and not inferred.
const OpDef& InputOp();
const OpDef& ConstantOp();
const OpDef& OpaqueOp();

}  // namespace detfuse
