#include "frontend/options.h"

#include <ranges>

#include "absl/strings/str_split.h"
#include "base/names.h"
#include "ir/verifier.h"
#include "passes/extractor.h"

namespace detfuse {
namespace {

Status CutGraph(Graph& graph, const LoadOptions& options) {
  std::map<std::string, Node*> values;
  for (const Output& output : graph.outputs) values[output.name] = output.value;
  for (Node& node : graph.nodes) values[node.name] = &node;
  const auto keys = std::views::keys(values);
  const std::set<std::string> names(keys.begin(), keys.end());
  ASSIGN_OR_RETURN(const std::vector<std::string> from, FindTensors(options.from, names));
  ASSIGN_OR_RETURN(const std::vector<std::string> to, FindTensors(options.to, names));
  if (!to.empty()) graph.outputs.clear();
  for (const std::string& name : to) graph.outputs.push_back({name, values[name]});
  std::set<std::string> told;
  for (const std::string& name : from) {
    *values[name] = {.op = &InputOp(), .type = values[name]->type, .name = name};
    told.merge(SymbolsOf(values[name]->type.shape));
  }
  NodeMap<int> uses;
  const auto is_told = [&](const Node& node) {  // Only its count is wanted, which an input has.
    return uses.at(&node) == 0 && node.counts() && told.contains(CountOf(node).symbol);
  };
  do {
    graph.RemoveDeadNodes();
    uses = graph.CountUses();
  } while (graph.nodes.remove_if(is_told) > 0);
  for (const std::string& name : from) {
    if (uses.at(values[name]) == 0)
      return InvalidArgumentError("no output of the cut depends on ", Quoted(name));
  }
  graph.nodes.remove_if([&](const Node& node) { return uses.at(&node) == 0 && !node.counts(); });
  return {};
}

}  // namespace

StatusOr<std::vector<std::string>> FindTensors(const std::vector<std::string>& entries,
                                               const std::set<std::string>& known) {
  std::vector<std::string> found;
  for (const std::string& entry : entries) {
    const std::vector<std::string> listed = absl::StrSplit(entry, ',');
    for (const std::string& name : known.contains(entry) ? std::vector{entry} : listed) {
      if (name.empty() || !known.contains(name)) {
        return InvalidArgumentError("there is no tensor ", Quoted(name), " to cut at",
                                    NearNames(name, {known.begin(), known.end()}));
      }
      if (!Contains(found, name)) found.push_back(name);
    }
  }
  return found;
}

Status ApplyLoadOptions(Graph& graph, const LoadOptions& options) {
  if (options.shapes.empty() && !options.cuts()) return {};
  if (options.cuts()) RETURN_IF_ERROR(CutGraph(graph, options));
  const std::vector<Port> inputs = graph.InputPorts();
  for (const auto& [name, shape] : options.shapes) {
    if (!Contains(inputs, name, &Port::name)) return UnknownInput(inputs, name);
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
