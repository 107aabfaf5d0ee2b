#include "frontend/graph_cut.h"

#include <algorithm>

#include "ir/verifier.h"

namespace detfuse {
namespace {

// An extent that was an expression of others becomes a symbol of its own.
void MakeInput(Node& node, std::set<std::string>& symbols, std::map<std::string, Dim>& renamed) {
  node = {.op = &InputOp(), .type = node.type, .name = node.name};
  for (Dim& extent : node.type.shape) {
    if (extent.constant() || extent.symbol()) continue;
    std::string name = Cat("cut", renamed.size());
    while (!symbols.insert(name).second) name += "_";
    extent = renamed.try_emplace(Cat(extent), Dim::Symbol(name)).first->second;
  }
}

Status CutGraph(Graph& graph, const LoadOptions& options, std::map<std::string, Dim>& renamed) {
  std::map<std::string, Node*> values;
  std::set<std::string> names, symbols;
  for (const Output& output : graph.outputs) values[output.name] = output.value;
  for (Node& node : graph.nodes) {
    values[node.name] = &node;
    for (const Dim& extent : node.type.shape) extent.CollectSymbols(symbols);
  }
  for (const auto& [name, node] : values) names.insert(name);
  ASSIGN_OR_RETURN(const std::vector<std::string> from, FindTensors(options.from, names));
  ASSIGN_OR_RETURN(const std::vector<std::string> to, FindTensors(options.to, names));
  if (!to.empty()) graph.outputs.clear();
  for (const std::string& name : to) graph.outputs.push_back({name, values[name]});
  for (const std::string& name : from) {
    values[name]->name = name;
    MakeInput(*values[name], symbols, renamed);
  }
  graph.RemoveDeadNodes();
  const NodeMap<int> uses = graph.CountUses();
  for (const std::string& name : from) {
    if (uses.at(values[name]) == 0)
      return Invalid("no output of the cut depends on ", Quoted(name));
  }
  graph.nodes.remove_if([&](const Node& node) { return uses.at(&node) == 0; });
  graph.nodes.sort(
      [](const Node& a, const Node& b) { return a.is(OpKind::kInput) > b.is(OpKind::kInput); });
  return {};
}

}  // namespace

Status ApplyLoadOptions(Graph& graph, const LoadOptions& options) {
  if (options.shapes.empty() && !options.cuts()) return {};
  std::map<std::string, Dim> renamed;
  if (options.cuts()) RETURN_IF_ERROR(CutGraph(graph, options, renamed));
  const std::vector<Port> inputs = graph.InputPorts();
  for (const auto& [name, shape] : options.shapes) {
    if (std::ranges::count(inputs, name, &Port::name) == 0) return UnknownInput(inputs, name);
  }

  // Attributes follow the inputs' symbols.
  std::unordered_map<std::string, Dim> replaced;
  const auto update = [&](Dim& dim) {
    dim = (renamed.contains(Cat(dim)) ? renamed[Cat(dim)] : dim).Substitute(replaced);
  };
  for (Node& node : graph.nodes) {
    if (node.is(OpKind::kInput) && options.shapes.contains(node.name)) {
      const Shape old = std::exchange(node.type.shape, options.shapes.at(node.name));
      for (size_t axis = 0; axis < old.size() && old.size() == node.type.shape.size(); ++axis) {
        if (const auto symbol = old[axis].symbol())
          replaced.try_emplace(*symbol, node.type.shape[axis]);
      }
    }
    for (auto& [name, value] : node.attributes) {
      if (auto* dim = std::get_if<Dim>(&value)) update(*dim);
      if (auto* shape = std::get_if<Shape>(&value)) std::ranges::for_each(*shape, update);
    }
    Requirements requirements;
    ASSIGN_OR_RETURN(node.type.shape, InferShape(node, requirements));
    node.group = nullptr;
  }
  return Verify(graph).status();
}

}  // namespace detfuse
