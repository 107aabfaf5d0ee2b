#include "frontend/graph_cut.h"

#include <algorithm>

#include "ir/verifier.h"
#include "passes/extractor.h"

namespace detfuse {
namespace {

Status CutGraph(Graph& graph, const LoadOptions& options) {
  std::map<std::string, Node*> values;
  std::set<std::string> names;
  for (const Output& output : graph.outputs) values[output.name] = output.value;
  for (Node& node : graph.nodes) values[node.name] = &node;
  for (const auto& [name, node] : values) names.insert(name);
  ASSIGN_OR_RETURN(const std::vector<std::string> from, FindTensors(options.from, names));
  ASSIGN_OR_RETURN(const std::vector<std::string> to, FindTensors(options.to, names));
  if (!to.empty()) graph.outputs.clear();
  for (const std::string& name : to) graph.outputs.push_back({name, values[name]});
  for (const std::string& name : from)
    *values[name] = {.op = &InputOp(), .type = values[name]->type, .name = name};
  graph.RemoveDeadNodes();
  const NodeMap<int> uses = graph.CountUses();
  for (const std::string& name : from) {
    if (uses.at(values[name]) == 0)
      return InvalidArgumentError("no output of the cut depends on ", Quoted(name));
  }
  graph.nodes.remove_if([&](const Node& node) { return uses.at(&node) == 0; });
  return {};
}

}  // namespace

Status ApplyLoadOptions(Graph& graph, const LoadOptions& options) {
  if (options.shapes.empty() && !options.cuts()) return {};
  if (options.cuts()) RETURN_IF_ERROR(CutGraph(graph, options));
  const std::vector<Port> inputs = graph.InputPorts();
  for (const auto& [name, shape] : options.shapes) {
    if (std::ranges::count(inputs, name, &Port::name) == 0) return UnknownInput(inputs, name);
  }
  Extractor piece(graph);
  for (const Node& node : graph.nodes) {
    if (!node.is(OpKind::kInput)) continue;
    const auto given = options.shapes.find(node.name);
    RETURN_IF_ERROR(piece.AddInput(
        node, node.name, node.type.layout,
        given == options.shapes.end() ? std::nullopt : std::optional(given->second)));
  }
  for (const Node& node : graph.nodes) {
    if (!node.is(OpKind::kInput)) RETURN_IF_ERROR(piece.Copy(node).status());
  }
  for (const auto& [name, value] : graph.outputs)
    piece.graph.outputs.push_back({name, piece.copies.at(value)});
  graph = std::move(piece.graph);
  return Verify(graph).status();
}

}  // namespace detfuse
