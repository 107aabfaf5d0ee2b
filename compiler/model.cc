#include "compiler/model.h"

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "compiler/advice.h"
#include "frontend/onnx/importer.h"
#include "frontend/pixels.h"
#include "ir/text.h"
#include "ir/type_parser.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

StatusOr<Graph> ParseText(std::string_view bytes, const Path& model, const LoadOptions& options) {
  ASSIGN_OR_RETURN(Graph graph, Parse(bytes, Ops(), model));
  RETURN_IF_ERROR(ApplyLoadOptions(graph, options));
  return graph;
}

StatusOr<Graph> ParseOnnx(std::string_view bytes, const Path& model, const LoadOptions& options) {
  StatusOr<Graph> graph = ImportOnnx(bytes, model, options);
  if (graph.ok()) return graph;
  return Status(graph.status().code(),
                Cat(graph.status().message(), AdviceFor(bytes, model, options)));
}

}  // namespace

bool IsArtifact(const Path& path) {
  return absl::EqualsIgnoreCase(path.extension().native(), ".dfa");
}

StatusOr<Graph> ParseModel(std::string_view bytes, bool is_text, const Path& model,
                           const LoadOptions& options) {
  RETURN_IF_ERROR(CheckNotLfsPointer(bytes, "the model"));
  ASSIGN_OR_RETURN(const Pixels pixels,
                   Annotate(ParsePixels(options.pixels.value_or("")), "pixels"));
  ASSIGN_OR_RETURN(Graph graph, (is_text ? ParseText : ParseOnnx)(bytes, model, options));
  if (options.pixels) RETURN_IF_ERROR(Annotate(TakePixels(graph, pixels), "pixels"));
  return graph;
}

StatusOr<Graph> LoadModel(const Path& path, const LoadOptions& options) {
  if (IsArtifact(path))
    return InvalidArgumentError(
        path.string(),
        " is an artifact, which holds no graph; give the model that it was built from");
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  const bool is_text = absl::EqualsIgnoreCase(path.extension().native(), ".dfir");
  StatusOr<Graph> graph = ParseModel(bytes, is_text, path, options);
  if (graph.ok()) return graph;
  const std::string message = Cat(graph.status().message());
  const bool at_line = is_text && message.find_first_not_of("0123456789") == message.find(':');
  return Status(graph.status().code(), Cat(path.string(), at_line ? ":" : ": ", message));
}

StatusOr<Shape> ParseShape(const std::string& extents) {
  const StatusOr<Type> type = ParseType(Cat("f32[", extents, "]"));
  if (type.ok()) return type->shape;
  return InvalidArgumentError(Quoted(extents), " is not a list of numbers and symbols");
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

std::string TensorFileName(std::string_view name) {
  constexpr size_t kLongest = 240;
  std::string escaped;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a: the same on every machine.
  for (const unsigned char c : name) {
    const bool plain = c >= ' ' && c != 0x7f && c != '/' && c != '\\' && c != '%';
    escaped += plain ? std::string(1, c) : absl::StrFormat("%%%02X", c);
    hash = (hash ^ c) * 0x100000001b3;
  }
  if (escaped.size() <= kLongest) return escaped + ".npy";
  return escaped.substr(0, kLongest - 18) + absl::StrFormat("%%%%%016x.npy", hash);
}

}  // namespace detfuse
