#include "ir/graph.h"

namespace detfuse {

Operands::Operands(const char* list) : names(list) {
  const size_t optional = names.find_first_of("[.");
  const int all = std::ranges::count(names, ',') + !names.empty();
  least = optional == names.npos ? all : std::ranges::count(names.substr(0, optional), ',');
  most = names.ends_with("...") ? kAnyCount : all;
}

const OpDef& InputOp() {
  static const OpDef op{"input", OpKind::kInput};
  return op;
}

const OpDef& ConstantOp() {
  static const OpDef op{"constant", OpKind::kConstant};
  return op;
}

const OpDef& OpaqueOp() {
  static const OpDef op{
      .name = "opaque",
      .kind = OpKind::kOpaque,
      .operands = "...",
      .shape = [](const Node& node, Decision&) -> StatusOr<Shape> { return node.type.shape; },
      .takes = Takes::kAny};
  return op;
}

const std::string& NearestLabel(const Node& node) {
  const Node* at = &node;
  while (LabelOf(*at).empty() && !at->operands.empty()) at = &at->data();
  return LabelOf(*at);
}

std::string ToString(const Node& node) {
  const std::string& label = LabelOf(node);
  return label.empty() ? node.op->name : Cat(node.op->name, " ", Quoted(label));
}

std::set<std::string> AttributeSymbols(const Node& node) {
  std::set<std::string> names;
  ForEachExtent(node.attributes, [&](const Dim& extent) { extent.CollectSymbols(names); });
  return names;
}

Count CountOf(const Node& node) { return {Cat(node.type.shape[0]), node.op->bound(node)}; }

std::vector<Count> Graph::Counts() const {
  std::vector<Count> counts;
  for (const Node& node : nodes) {
    if (node.counts()) counts.push_back(CountOf(node));
  }
  return counts;
}

Graph Graph::Clone() const {
  Graph clone;
  clone.name = name;
  clone.sources = sources;
  clone.definitions = definitions;
  clone.excess_precision = excess_precision;
  NodeMap<Node*> twins;
  absl::flat_hash_map<const Stage*, std::shared_ptr<Stage>> stages;
  for (const Node& node : nodes) {
    Node& twin = clone.nodes.emplace_back(node);
    twins[&node] = &twin;
    if (!node.stage) continue;
    std::shared_ptr<Stage>& stage = stages[node.stage.get()];
    twin.stage = stage = stage ? stage : std::make_shared<Stage>(*node.stage);
  }
  for (Node& twin : clone.nodes) {
    for (Node*& operand : twin.operands) operand = twins.at(operand);
  }
  for (const auto& [label, value] : outputs) clone.outputs.push_back({label, twins.at(value)});
  return clone;
}

std::vector<Port> Graph::InputPorts() const {
  std::vector<Port> ports;
  for (const Node& node : nodes) {
    if (node.is(OpKind::kInput)) ports.push_back({node.name, node.type});
  }
  return ports;
}

std::vector<Port> Graph::OutputPorts() const {
  return ListOf(outputs, [](const Output& it) { return Port{it.name, it.value->type}; });
}

NodeMap<int> Graph::CountUses() const {
  NodeMap<int> uses;
  for (const Node& node : nodes) {
    uses[&node] = 0;
    for (const Node* operand : node.operands) ++uses[operand];
  }
  for (const Output& output : outputs) ++uses[output.value];
  return uses;
}

void Graph::RemoveDeadNodes() {
  NodeMap<int> uses = CountUses();
  std::set<std::string> mentioned;
  for (auto node = nodes.end(); node != nodes.begin();) {
    --node;
    if (uses[&*node] > 0 || node->is(OpKind::kInput) ||
        (node->counts() && mentioned.contains(CountOf(*node).symbol))) {
      mentioned.merge(AttributeSymbols(*node));
      if (node->is(OpKind::kOpaque)) mentioned.merge(SymbolsOf(node->type.shape));
      continue;
    }
    for (const Node* operand : node->operands) --uses[operand];
    node = nodes.erase(node);
  }
  for (auto definition = definitions.end(); definition != definitions.begin();) {
    if (mentioned.contains((--definition)->symbol)) {
      definition->value.CollectSymbols(mentioned);
    } else {
      definition = definitions.erase(definition);
    }
  }
}

std::vector<Nodes> Graph::Stages() const {
  std::vector<Nodes> stages;
  for (Group& group : Groups()) std::ranges::move(group, std::back_inserter(stages));
  return stages;
}

std::vector<Group> Graph::Groups() const {
  std::vector<Group> groups;
  const Stage* last = nullptr;
  for (const Node& node : nodes) {
    if (node.stage && node.stage.get() != last) {
      if (!last || !node.stage->chained) groups.emplace_back();
      groups.back().emplace_back();
    }
    if (node.stage) groups.back().back().push_back(&node);
    last = node.stage.get();
  }
  return groups;
}

}  // namespace detfuse
