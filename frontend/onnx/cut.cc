#include "frontend/onnx/cut.h"

#include <algorithm>
#include <climits>

#include "absl/container/flat_hash_set.h"
#include "frontend/onnx/functions.h"
#include "ir/lexer.h"
#include "ir/verifier.h"

namespace detfuse {
namespace {

// The names that an outer graph defines, or a graph's own inputs and weights.
struct Scope {
  absl::flat_hash_set<std::string> names;
  const Scope* outer;

  bool Has(const std::string& name) const {
    return names.contains(name) || (outer && outer->Has(name));
  }
};

// For each node, those that it reads. A name that `given` has is not also a later node's.
std::vector<std::vector<size_t>> FindProducers(const onnx::GraphProto& graph, const Scope& given) {
  absl::flat_hash_map<std::string, size_t> makers;
  for (size_t i = 0; i < graph.node.size(); ++i) {
    for (const std::string& name : graph.node[i].output) makers.try_emplace(name, i);
  }
  std::vector<std::vector<size_t>> producers(graph.node.size());
  for (size_t i = 0; i < producers.size(); ++i) {
    for (const std::string& name : NamesRead(graph.node[i])) {
      const auto found = makers.find(name);
      if (found != makers.end() && (found->second < i || !given.Has(name)))
        producers[i].push_back(found->second);
    }
  }
  return producers;
}

// Depth first, so that a node moves only if an earlier one needs it.
Status SortNodes(onnx::GraphProto& graph, const Scope* outer) {
  Scope given{{}, outer};
  for (const auto& input : graph.input) given.names.insert(input.name);
  for (const auto& tensor : graph.initializer) given.names.insert(tensor.name);
  Scope inside{{}, &given};
  for (const onnx::NodeProto& node : graph.node)
    inside.names.insert(node.output.begin(), node.output.end());
  for (onnx::NodeProto& node : graph.node) {
    // A branch may use the name of its node's own result.
    for (const std::string& name : node.output) inside.names.erase(name);
    for (onnx::AttributeProto& attribute : node.attribute) {
      if (!attribute.g.node.empty()) RETURN_IF_ERROR(SortNodes(attribute.g, &inside));
    }
    inside.names.insert(node.output.begin(), node.output.end());
  }
  std::vector<std::vector<size_t>> waits = FindProducers(graph, given);
  enum State { kNew, kOpen, kPlaced };
  std::vector<State> states(waits.size(), kNew);
  std::vector<onnx::NodeProto> sorted;
  for (size_t root = 0; root < waits.size(); ++root) {
    for (std::vector<size_t> path = {root}; states[root] != kPlaced;) {
      const size_t at = path.back();
      states[at] = waits[at].empty() ? kPlaced : kOpen;
      if (states[at] == kPlaced) {
        sorted.push_back(std::move(graph.node[at]));
        path.pop_back();
        continue;
      }
      const size_t next = waits[at].back();
      waits[at].pop_back();
      if (states[next] == kOpen)
        return InvalidArgumentError("it has a cycle: ", Describe(graph.node[next]),
                                    " depends on its own result");
      if (states[next] == kNew) path.push_back(next);
    }
  }
  graph.node = std::move(sorted);
  return {};
}

}  // namespace

StatusOr<OnnxFile> OnnxFile::Parse(std::string_view bytes, const Path& path) {
  if (bytes.size() > INT_MAX) return InvalidArgumentError("it is past ONNX's limit of 2 GiB");
  OnnxFile file{onnx::DecodeModel(bytes).value_or(onnx::ModelProto()), 0, path};
  if (!file.model.graph && bytes.size() > 4 && bytes.substr(4).starts_with("ORTM")) {
    return InvalidArgumentError(
        "it is in ONNX Runtime's own ORT format; give the .onnx file that it was made from");
  }
  if (!file.model.graph && bytes.starts_with("\211DFA"))
    return InvalidArgumentError("it is a compiled artifact, whose name should end in .dfa");
  if (!file.model.graph) return InvalidArgumentError("it is not an ONNX model, or is cut short");
  RETURN_IF_ERROR(CheckNodeCount(file.model.graph->node.size()));
  ASSIGN_OR_RETURN(file.opset, FindOpset(file.model.opset_import));
  RETURN_IF_ERROR(InlineFunctions(file.model));
  for (const onnx::NodeProto& node : file.model.graph->node) {
    if (file.opset == 0) file.opset = node.opset;  // The graph may hold nothing but calls.
  }
  if (file.opset == 0)
    return InvalidArgumentError("it names no ONNX opset; the file may be cut short");
  RETURN_IF_ERROR(SortNodes(*file.model.graph, nullptr));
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
