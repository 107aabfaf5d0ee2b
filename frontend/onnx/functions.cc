#include "frontend/onnx/functions.h"

#include <climits>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/verifier.h"

namespace detfuse {
namespace {

using onnx::AttributeProto, onnx::FunctionProto, onnx::GraphProto, onnx::NodeProto;

// Calls `visit` with each name of a tensor, but for those in the graph's nodes.
void ForEachOwnName(GraphProto& graph, const auto& visit) {
  for (auto* infos : {&graph.input, &graph.output, &graph.value_info}) {
    for (auto& info : *infos) visit(info.name);
  }
  for (auto& tensor : graph.initializer) visit(tensor.name);
}

// Roughly what a copy costs, in bytes.
size_t SizeOf(const onnx::TensorProto& tensor) {
  return sizeof(tensor) + tensor.raw_data.value_or("").size() + tensor.name.size() +
         sizeof(int64_t) *
             (tensor.dims.size() + tensor.float_data.size() + tensor.double_data.size() +
              tensor.int32_data.size() + tensor.int64_data.size());
}
size_t SizeOf(const NodeProto& node);
size_t SizeOf(const AttributeProto& attribute) {
  size_t size = sizeof(attribute) + attribute.s.size() + SizeOf(attribute.t) +
                sizeof(int64_t) * (attribute.floats.size() + attribute.ints.size());
  for (const auto& tensor : attribute.g.initializer) size += SizeOf(tensor);
  for (const NodeProto& inner : attribute.g.node) size += SizeOf(inner);
  return size;
}
size_t SizeOf(const NodeProto& node) {
  size_t size = sizeof(node) + node.name.size() + node.op_type.size();
  for (const AttributeProto& attribute : node.attribute) size += SizeOf(attribute);
  return size;
}

class Inliner {
 public:
  explicit Inliner(onnx::ModelProto& model) {
    for (const FunctionProto& it : model.functions)
      functions_.try_emplace({it.domain, it.name, it.overload}, &it);
    Reserve(*model.graph);
  }

  Status Expand(std::vector<NodeProto>& nodes, int depth = 0) {
    constexpr int kMaxDepth = 100;
    if (depth > kMaxDepth)
      return InvalidArgumentError("its functions and branches nest more than ", kMaxDepth, " deep");
    for (NodeProto& node : std::exchange(nodes, {})) {
      RETURN_IF_ERROR(CheckNodeCount(++count_));
      for (AttributeProto& attribute : node.attribute) {
        if (!attribute.g.node.empty()) RETURN_IF_ERROR(Expand(attribute.g.node, depth + 1));
      }
      const auto found = functions_.find({node.domain, node.op_type, node.overload});
      if (found == functions_.end()) {
        nodes.push_back(std::move(node));
        continue;
      }
      const FunctionProto& function = *found->second;
      if (!open_.insert(&function).second)
        return InvalidArgumentError("function ", Quoted(function.name), " calls itself");
      ASSIGN_OR_RETURN(
          std::vector<NodeProto> body,
          Annotate(Instantiate(function, node), Cat("function ", Quoted(function.name))));
      RETURN_IF_ERROR(Expand(body, depth + 1));
      std::ranges::move(body, std::back_inserter(nodes));
      open_.erase(&function);
    }
    return {};
  }

 private:
  struct Call {
    const FunctionProto& function;
    const NodeProto& node;
    int opset;
    std::string prefix;
    absl::flat_hash_map<std::string, std::string> names = {{"", ""}};
  };

  void Reserve(GraphProto& graph) {
    ForEachOwnName(graph, [&](const std::string& name) { taken_.try_emplace(name); });
    for (NodeProto& node : graph.node) {
      for (const std::string& name : node.input) taken_.try_emplace(name);
      for (const std::string& name : node.output) taken_.try_emplace(name);
      for (AttributeProto& attribute : node.attribute) Reserve(attribute.g);
    }
  }

  Status Spend(size_t bytes) {
    bytes_ += bytes;
    if (bytes_ <= INT_MAX) return {};
    return InvalidArgumentError("with its calls written out, the model is past 2 GiB");
  }

  void Rename(Call& call, std::string& name) {
    const auto [found, added] = call.names.try_emplace(name);
    if (added && bytes_ <= INT_MAX) {
      const std::string wanted = found->second = call.prefix + name;
      while (!taken_.try_emplace(found->second).second)
        found->second = Cat(wanted, "_", ++taken_[wanted]);
    }
    if (bytes_ <= INT_MAX) name = found->second;
    bytes_ += sizeof(std::string) + name.size();
  }

  // Turns a copy of one of the function's nodes into a node of this call.
  Status Bind(Call& call, NodeProto& node) {
    const auto rename = [&](std::string& name) { Rename(call, name); };
    std::ranges::for_each(node.input, rename);
    std::ranges::for_each(node.output, rename);
    if (!node.name.empty()) node.name.insert(0, call.prefix);
    node.opset = call.opset;
    RETURN_IF_ERROR(Spend(node.name.size()));
    for (AttributeProto& attribute : std::exchange(node.attribute, {})) {
      if (attribute.ref_attr_name.empty()) {
        ForEachOwnName(attribute.g, rename);
        for (NodeProto& inner : attribute.g.node) RETURN_IF_ERROR(Bind(call, inner));
        node.attribute.push_back(std::move(attribute));
        continue;
      }
      // One that is neither given nor has a default is left out.
      for (const auto* list : {&call.node.attribute, &call.function.attribute_proto}) {
        const auto given = std::ranges::find(*list, attribute.ref_attr_name, &AttributeProto::name);
        if (given == list->end()) continue;
        RETURN_IF_ERROR(Spend(SizeOf(*given)));
        node.attribute.emplace_back(*given).name = attribute.name;
        break;
      }
    }
    return {};
  }

  StatusOr<std::vector<NodeProto>> Instantiate(const FunctionProto& function,
                                               const NodeProto& node) {
    if (node.input.size() > function.input.size() || node.output.size() > function.output.size())
      return InvalidArgumentError("a call has more inputs or outputs than it declares");
    ASSIGN_OR_RETURN(const int opset, FindOpset(function.opset_import));
    Call call{function, node, opset != 0 ? opset : node.opset,
              Cat(node.name.empty() ? function.name : node.name, "/")};
    for (size_t i = 0; i < function.input.size(); ++i)
      call.names.try_emplace(function.input[i], i < node.input.size() ? node.input[i] : "");
    std::vector<NodeProto> body, copies;  // An output may be an input, or an earlier output.
    for (size_t i = 0; i < node.output.size(); ++i) {
      if (node.output[i].empty()) continue;
      const auto [found, added] = call.names.try_emplace(function.output[i], node.output[i]);
      if (!added)
        copies.push_back(
            {.op_type = "Identity", .input = {found->second}, .output = {node.output[i]}});
    }
    for (const NodeProto& original : function.node) {
      RETURN_IF_ERROR(Spend(SizeOf(original)));
      RETURN_IF_ERROR(Bind(call, body.emplace_back(original)));
    }
    RETURN_IF_ERROR(Spend(function.input.size() * sizeof(std::string)));
    std::ranges::move(copies, std::back_inserter(body));
    return body;
  }

  std::map<std::tuple<std::string, std::string, std::string>, const FunctionProto*> functions_;
  absl::flat_hash_set<const FunctionProto*> open_;
  absl::flat_hash_map<std::string, int> taken_;  // With the last suffix that each was given.
  size_t count_ = 0, bytes_ = 0;
};

}  // namespace

StatusOr<int> FindOpset(const std::vector<onnx::OperatorSetIdProto>& imports) {
  constexpr int kFirstOpset = 7, kLastOpset = 29;
  for (const auto& opset : imports) {
    if (!opset.domain.empty() && opset.domain != "ai.onnx") continue;
    if (opset.version >= kFirstOpset && opset.version <= kLastOpset) return opset.version;
    return InvalidArgumentError("it has opset ", opset.version, ", and detfuse reads opsets ",
                                kFirstOpset, " to ", kLastOpset);
  }
  return 0;
}

Status InlineFunctions(onnx::ModelProto& model) {
  return model.functions.empty() ? Status() : Inliner(model).Expand(model.graph->node);
}

}  // namespace detfuse
