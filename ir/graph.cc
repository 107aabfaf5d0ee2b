#include "ir/graph.h"

namespace detfuse {

const OpDef& InputOp() {
  static const OpDef op{"input", OpKind::kInput};
  return op;
}

const OpDef& ConstantOp() {
  static const OpDef op{"constant", OpKind::kConstant};
  return op;
}

std::string ToString(const Node& node) {
  const std::string& label = node.source.empty() ? node.name : node.source;
  return label.empty() ? node.op->name : Cat(node.op->name, " ", Quoted(label));
}

Graph Graph::Clone() const {
  Graph clone;
  clone.name = name;
  NodeMap<Node*> twins;
  const Group* last_group = nullptr;
  std::shared_ptr<Group> group;
  for (const Node& node : nodes) {
    Node& twin = clone.nodes.emplace_back(node);
    twins[&node] = &twin;
    for (Node*& operand : twin.operands) operand = twins.at(operand);
    if (!node.group) continue;
    if (std::exchange(last_group, node.group.get()) != node.group.get()) {
      group = std::make_shared<Group>(*node.group);
    }
    twin.group = group;
  }
  for (const Output& output : outputs)
    clone.outputs.push_back({output.name, twins.at(output.value)});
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
  std::vector<Port> ports;
  ports.reserve(outputs.size());
  for (const Output& output : outputs) ports.push_back({output.name, output.value->type});
  return ports;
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

std::vector<std::vector<const Node*>> Graph::Groups() const {
  std::vector<std::vector<const Node*>> groups;
  const Group* last = nullptr;
  for (const Node& node : nodes) {
    if (node.group && node.group.get() != last) groups.emplace_back();
    if (node.group) groups.back().push_back(&node);
    last = node.group.get();
  }
  return groups;
}

}  // namespace detfuse
