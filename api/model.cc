#include "api/model.h"

#include <algorithm>

#include "ir/text.h"
#include "ir/verifier.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

// Groups and lanes were chosen for the old shapes, so they go.
Status Reshape(Graph& graph, const InputShapes& shapes) {
  for (Node& node : graph.nodes) {
    if (node.is(OpKind::kInput) && shapes.contains(node.name))
      node.type.shape = shapes.at(node.name);
    Requirements requirements;
    ASSIGN_OR_RETURN(node.type.shape, InferShape(node, requirements));
    node.group = nullptr;
  }
  return {};
}

}  // namespace

StatusOr<Graph> LoadModel(const Path& path, const InputShapes& shapes) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  StatusOr<Graph> graph;
  if (path.extension() == ".dfir") {
    graph = Parse(bytes, Ops(), path.parent_path());
    if (!graph.ok()) return Invalid(path.string(), ":", graph.status().message());
    if (!shapes.empty()) RETURN_IF_ERROR(Annotate(Reshape(*graph, shapes), path.string()));
  } else {
    graph = ImportOnnx(bytes, path.parent_path(), shapes);
    RETURN_IF_ERROR(Annotate(graph.status(), path.string()));
  }
  const std::vector<Port> inputs = graph->InputPorts();
  for (const auto& [name, shape] : shapes) {
    if (std::ranges::count(inputs, name, &Port::name) == 0) return UnknownInput(inputs, name);
  }
  return graph;
}

StatusOr<Files> SaveModel(const Graph& graph, const Path& path) {
  const Path beside = path.string() + ".safetensors";
  WeightFile weights(beside.filename());
  Files files = {{path, Print(graph, weights)}};
  if (weights.tensors().empty()) return files;
  ASSIGN_OR_RETURN(std::string bytes, EncodeSafetensors(weights.tensors()));
  files.emplace_back(beside, std::move(bytes));
  return files;
}

}  // namespace detfuse
