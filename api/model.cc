#include "api/model.h"

#include "frontend/graph_cut.h"
#include "ir/text.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

bool IsText(const Path& path) { return path.extension() == ".dfir"; }

}  // namespace

StatusOr<Graph> LoadModel(const Path& path, const LoadOptions& options,
                          std::vector<Refusal>* refusals) {
  ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
  std::vector<Refusal> unwanted;
  if (!IsText(path))
    return Annotate(
        ImportOnnx(std::move(bytes), path.parent_path(), options, refusals ? *refusals : unwanted),
        path.string());
  StatusOr<Graph> graph = Parse(bytes, Ops(), path.parent_path());
  if (!graph.ok()) return Invalid(path.string(), ":", graph.status().message());
  RETURN_IF_ERROR(Annotate(ApplyLoadOptions(*graph, options), path.string()));
  return graph;
}

StatusOr<std::vector<Part>> FindModelParts(const Path& path, const LoadOptions& options) {
  if (IsText(path)) return std::vector<Part>();
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  return FindParts(bytes, path.parent_path(), options);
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
