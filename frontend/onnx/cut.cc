#include "frontend/onnx/cut.h"

#include <algorithm>
#include <climits>

#include "ir/lexer.h"
#include "ir/verifier.h"

namespace detfuse {
namespace {

StatusOr<int> FindOpset(const onnx::ModelProto& model) {
  for (const auto& opset : model.opset_import) {
    if (!opset.domain.empty() && opset.domain != "ai.onnx") continue;
    if (opset.version >= kFirstOpset && opset.version <= kLastOpset) return opset.version;
    return InvalidArgumentError("it has opset ", opset.version, ", and detfuse reads opsets ",
                                kFirstOpset, " to ", kLastOpset);
  }
  return InvalidArgumentError("it names no ONNX opset; the file may be cut short");
}

}  // namespace

StatusOr<OnnxFile> OnnxFile::Parse(std::string_view bytes, const Path& path) {
  if (bytes.size() > INT_MAX) return InvalidArgumentError("it is past ONNX's limit of 2 GiB");
  OnnxFile file{onnx::DecodeModel(bytes).value_or(onnx::ModelProto()), 0, path};
  if (!file.model.graph && bytes.size() > 4 && bytes.substr(4).starts_with("ORTM")) {
    return InvalidArgumentError(
        "it is in ONNX Runtime's own ORT format; give the .onnx file that it was made from");
  }
  if (!file.model.graph) return InvalidArgumentError("it is not an ONNX model, or is cut short");
  RETURN_IF_ERROR(CheckNodeCount(file.model.graph->node.size()));
  ASSIGN_OR_RETURN(file.opset, FindOpset(file.model));
  return file;
}

std::string NameOf(const onnx::NodeProto& proto) {
  return proto.name.empty() && !proto.output.empty() ? proto.output[0] : proto.name;
}

std::string Describe(const onnx::NodeProto& proto) {
  const std::string& op = proto.op_type;
  return Cat(IsIdentifier(op) ? op : Quoted(op), " node ", Quoted(NameOf(proto)));
}

std::vector<std::string> NamesRead(const onnx::NodeProto& proto) {
  std::vector<std::string> names = proto.input;
  for (const onnx::AttributeProto& attribute : proto.attribute) {
    const onnx::GraphProto& graph = attribute.g;
    std::set<std::string> own;
    const auto read = [&](const std::string& name) {
      if (!own.contains(name)) names.push_back(name);
    };
    for (const auto& input : graph.input) own.insert(input.name);
    for (const auto& tensor : graph.initializer) own.insert(tensor.name);
    for (const onnx::NodeProto& inner : graph.node) {
      std::ranges::for_each(NamesRead(inner), read);
      own.insert(inner.output.begin(), inner.output.end());
    }
    for (const auto& output : graph.output) read(output.name);
  }
  std::erase(names, "");
  return names;
}

StatusOr<Cut> Cut::Make(const onnx::GraphProto& graph, const std::vector<std::string>& from,
                        const std::vector<std::string>& to) {
  std::set<std::string> defined;
  for (const auto& tensor : graph.initializer) defined.insert(tensor.name);
  std::vector<std::string> own_inputs;
  for (const auto& input : graph.input) {
    if (!defined.contains(input.name))
      own_inputs.push_back(input.name);  // Older exporters list the weights.
  }
  const bool cuts = !from.empty() || !to.empty();
  for (const onnx::NodeProto& node : graph.node) {
    if (cuts) defined.insert(node.output.begin(), node.output.end());
  }
  defined.insert(own_inputs.begin(), own_inputs.end());

  Cut cut;
  ASSIGN_OR_RETURN(const std::vector<std::string> starts, FindTensors(from, defined));
  ASSIGN_OR_RETURN(cut.outputs, FindTensors(to, defined));
  if (to.empty()) cut.outputs = ListOf(graph.output, &onnx::ValueInfoProto::name);
  cut.from = {starts.begin(), starts.end()};
  for (const std::string& name : own_inputs) cut.from.erase(name);

  std::set<std::string> needed(cut.outputs.begin(), cut.outputs.end());
  const auto is_needed = [&](const std::string& name) {
    return !name.empty() && needed.contains(name) && !cut.from.contains(name);
  };
  for (auto node = graph.node.rbegin(); node != graph.node.rend(); ++node) {
    if (std::ranges::none_of(node->output, is_needed)) continue;
    for (std::string& name : NamesRead(*node)) needed.insert(std::move(name));
    cut.nodes.push_back(&*node);
  }
  std::ranges::reverse(cut.nodes);
  std::ranges::copy_if(own_inputs, std::back_inserter(cut.inputs),
                       [&](const std::string& name) { return !cuts || needed.contains(name); });
  for (const std::string& name : starts) {
    if (!needed.contains(name))
      return InvalidArgumentError("no output of the cut depends on ", Quoted(name));
    if (cut.from.contains(name)) cut.inputs.push_back(name);
  }
  return cut;
}

}  // namespace detfuse
