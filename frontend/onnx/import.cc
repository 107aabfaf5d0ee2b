// A whole ONNX file to IR.
#include "base/sources.h"
#include "frontend/onnx/importer.h"

namespace detfuse {
namespace {

Status CheckShapeNames(const OnnxFile& file, const LoadOptions& options, const Cut& cut) {
  for (const auto& [name, shape] : options.shapes) {
    const auto& own = file.model.graph->input;
    if (Contains(cut.inputs, name) ||
        (options.cuts() && Contains(own, name, &onnx::ValueInfoProto::name)))
      continue;
    return UnknownInput(ListOf(cut.inputs, [](const std::string& it) { return Port{it}; }), name);
  }
  return {};
}

// No output may replace them, though a cut leaves some unread.
void RecordWeightFiles(const OnnxFile& file) {
  std::set<std::string> names;
  for (const onnx::TensorProto& weight : file.model.graph->initializer) {
    for (const auto& entry : weight.external_data) {
      if (entry.key == "location") names.insert(entry.value);
    }
  }
  for (const std::string& name : names) Sources::Record(file.path.parent_path() / name);
}

}  // namespace

StatusOr<Graph> ImportOnnx(std::string_view bytes, const Path& path, const LoadOptions& options) {
  ASSIGN_OR_RETURN(const OnnxFile file, OnnxFile::Parse(bytes, path));
  RecordWeightFiles(file);
  ASSIGN_OR_RETURN(const Cut cut, Cut::Make(*file.model.graph, options.from, options.to));
  RETURN_IF_ERROR(CheckShapeNames(file, options, cut));
  Importer importer(file, options);
  RETURN_IF_ERROR(importer.Run(cut));
  return importer.Finish(cut);
}

}  // namespace detfuse
