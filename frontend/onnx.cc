#include "frontend/onnx.h"

#include <algorithm>

#include "frontend/onnx_importer.h"
#include "frontend/onnx_parts.h"

namespace detfuse {
namespace {

// Files seldom give the shapes inside a model, so the nodes before a cut are imported for them.
std::map<std::string, Type> InferCutTypes(const OnnxFile& file, const LoadOptions& options,
                                          const Cut& cut) {
  if (cut.from.empty()) return {};
  const StatusOr<Cut> before =
      Cut::Make(file.model.graph(), {}, {cut.from.begin(), cut.from.end()});
  Importer importer(file, options);
  return before.ok() && importer.Run(*before).ok() ? importer.TypesOf(cut.from)
                                                   : std::map<std::string, Type>();
}

Status CheckShapeNames(const OnnxFile& file, const LoadOptions& options, const Cut& cut) {
  for (const auto& [name, shape] : options.shapes) {
    const bool before_cut = options.cuts() && std::ranges::count(file.model.graph().input(), name,
                                                                 &onnx::ValueInfoProto::name) > 0;
    if (before_cut || std::ranges::count(cut.inputs, name) > 0) continue;
    std::vector<Port> ports;
    ports.reserve(cut.inputs.size());
    for (const std::string& input : cut.inputs) ports.push_back({input});
    return UnknownInput(ports, name);
  }
  return {};
}

Status TryImport(const OnnxFile& file, const LoadOptions& options, const Part& part,
                 std::map<std::string, Type> types) {
  ASSIGN_OR_RETURN(const Cut cut, Cut::Make(file.model.graph(), part.from, part.to));
  Importer importer(file, options, std::move(types));
  RETURN_IF_ERROR(importer.Run(cut));
  std::vector<Refusal> refusals;
  return std::move(importer).Finish(cut, refusals).status();
}

}  // namespace

StatusOr<Graph> ImportOnnx(std::string bytes, const Path& folder, const LoadOptions& options,
                           std::vector<Refusal>& refusals) {
  ASSIGN_OR_RETURN(const OnnxFile file, OnnxFile::Parse(bytes, folder));
  std::string().swap(bytes);
  ASSIGN_OR_RETURN(const Cut cut, Cut::Make(file.model.graph(), options.from, options.to));
  RETURN_IF_ERROR(CheckShapeNames(file, options, cut));
  Importer importer(file, options, InferCutTypes(file, options, cut));
  RETURN_IF_ERROR(importer.Run(cut));
  return std::move(importer).Finish(cut, refusals);
}

StatusOr<std::vector<Part>> FindParts(std::string_view bytes, const Path& folder,
                                      const LoadOptions& options) {
  constexpr size_t kShown = 5;
  ASSIGN_OR_RETURN(const OnnxFile file, OnnxFile::Parse(bytes, folder));
  ASSIGN_OR_RETURN(const Cut cut, Cut::Make(file.model.graph(), options.from, options.to));
  Importer survey(file, options, InferCutTypes(file, options, cut));
  RETURN_IF_ERROR(survey.Run(cut));
  std::set<const onnx::NodeProto*> failed;
  for (const Importer::Failure& failure : survey.failures())
    failed.insert({failure.node, failure.holder});
  std::vector<Part> parts = Partition(cut, failed, kShown);
  for (Part& part : parts) {
    std::map<std::string, Type> types = survey.TypesOf({part.from.begin(), part.from.end()});
    std::ranges::copy_if(part.from, std::back_inserter(part.unshaped),
                         [&](const std::string& name) { return !types.contains(name); });
    if (part.unshaped.empty()) part.trial = TryImport(file, options, part, std::move(types));
  }
  return parts;
}

}  // namespace detfuse
