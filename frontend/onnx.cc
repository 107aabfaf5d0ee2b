#include "frontend/onnx.h"

#include <algorithm>
#include <climits>
#include <set>

#include "absl/strings/ascii.h"
#include "frontend/onnx_ops.h"
#include "ir/lexer.h"
#include "ir/verifier.h"

namespace detfuse {
namespace {

std::string NameOf(const onnx::NodeProto& proto) {
  return proto.name().empty() && proto.output_size() > 0 ? proto.output(0) : proto.name();
}

std::string Describe(const onnx::NodeProto& proto) {
  const std::string& op = proto.op_type();
  return Cat(IsIdentifier(op) ? op : Quoted(op), " node ", Quoted(NameOf(proto)));
}

StatusOr<int> FindOpset(const onnx::ModelProto& model) {
  for (const auto& opset : model.opset_import()) {
    if (!opset.domain().empty() && opset.domain() != "ai.onnx") continue;
    if (opset.version() >= kFirstOpset && opset.version() <= kLastOpset) return opset.version();
    return Invalid("it has opset ", opset.version(), ", and detfuse reads opsets ", kFirstOpset,
                   " to ", kLastOpset);
  }
  return Invalid("it names no ONNX opset; the file may be cut short");
}

// The nodes that the outputs depend on, in the file's order.
std::vector<const onnx::NodeProto*> LiveNodes(const onnx::GraphProto& proto) {
  std::set<std::string> needed;
  for (const auto& output : proto.output()) needed.insert(output.name());
  std::vector<const onnx::NodeProto*> live;
  for (auto node = proto.node().rbegin(); node != proto.node().rend(); ++node) {
    const auto is_needed = [&](const std::string& name) {
      return !name.empty() && needed.contains(name);
    };
    if (std::none_of(node->output().begin(), node->output().end(), is_needed)) continue;
    needed.insert(node->input().begin(), node->input().end());
    live.push_back(&*node);
  }
  std::ranges::reverse(live);
  return live;
}

class Importer {
 public:
  Importer(const Path& folder, const InputShapes& shapes) : tensors_(folder), shapes_(shapes) {
    for (const auto& [name, shape] : shapes) {
      for (const Dim& extent : shape) {
        if (const auto symbol = extent.symbol()) Symbol(*symbol);
      }
    }
  }

  StatusOr<Graph> Run(const onnx::GraphProto& proto, int opset) && {
    const std::vector<const onnx::NodeProto*> nodes = LiveNodes(proto);
    for (const onnx::NodeProto* node : nodes)
      RETURN_IF_ERROR(Annotate(CheckSupported(*node), Describe(*node)));
    if (!proto.name().empty()) graph_.name = proto.name();
    for (const auto& tensor : proto.initializer()) initializers_[tensor.name()] = &tensor;
    for (const auto& input : proto.input()) {
      if (initializers_.contains(input.name())) continue;  // Older exporters list the weights.
      ASSIGN_OR_RETURN(const Type type,
                       Annotate(InputType(input), Cat("input ", Quoted(input.name()))));
      ASSIGN_OR_RETURN(values_[input.name()], builder_.Input(input.name(), type));
    }
    for (const onnx::NodeProto* node : nodes) {
      const Status status = Add(*node, opset);
      // The builder's errors already name the node.
      const bool named =
          status.message().find(Quoted(NameOf(*node)) + ": ") != absl::string_view::npos;
      RETURN_IF_ERROR(named ? status : Annotate(status, Describe(*node)));
    }
    for (const auto& output : proto.output()) {
      ASSIGN_OR_RETURN(Node * value, Annotate(Find(output.name()), "an output"));
      graph_.outputs.push_back({output.name(), value});
    }
    RETURN_IF_ERROR(Verify(graph_).status());
    return std::move(graph_);
  }

 private:
  // An identifier that no other symbol has.
  Dim FreshSymbol(std::string name) {
    std::ranges::replace_if(name, [](char c) { return !absl::ascii_isalnum(c); }, '_');
    if (!IsIdentifier(name)) name.insert(0, "_");
    while (!taken_.insert(name).second) name += "_";
    return Dim::Symbol(name);
  }

  Dim Symbol(const std::string& name) {
    if (!symbols_.contains(name)) symbols_[name] = FreshSymbol(name);
    return symbols_[name];
  }

  StatusOr<Type> InputType(const onnx::ValueInfoProto& input) {
    // What exporters write for an extent that has no name, and so equals no other.
    static const std::set<std::string> kAnyExtent = {"", "?", "*", "-1", "None"};
    if (!input.type().has_tensor_type()) return Invalid("it is not a tensor");
    const auto& proto = input.type().tensor_type();
    Type type;
    ASSIGN_OR_RETURN(type.dtype, ImportDType(proto.elem_type()));
    if (shapes_.contains(input.name())) return Type{type.dtype, shapes_.at(input.name())};
    if (!proto.has_shape()) return Invalid("its rank is unknown; give it a shape");
    for (const auto& dim : proto.shape().dim()) {
      const bool named = !kAnyExtent.contains(dim.dim_param());
      type.shape.push_back(dim.has_dim_value() && dim.dim_value() >= 0 ? dim.dim_value()
                           : named                                     ? Symbol(dim.dim_param())
                                   : FreshSymbol(Cat(input.name(), "_", type.rank())));
    }
    return type;
  }

  StatusOr<Node*> Find(const std::string& name) {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    if (const auto found = extra_outputs_.find(name); found != extra_outputs_.end()) {
      return Invalid(Quoted(name), " comes from ", found->second,
                     ", of which only the first output is supported");
    }
    const auto initializer = initializers_.find(name);
    if (initializer == initializers_.end()) {
      return Invalid(Quoted(name), " is no input, dense initializer or result of an earlier node");
    }
    ASSIGN_OR_RETURN(const Tensor tensor, Annotate(tensors_.Import(*initializer->second),
                                                   Cat("initializer ", Quoted(name))));
    return values_[name] = builder_.Constant(tensor, name);
  }

  Status Add(const onnx::NodeProto& proto, int opset) {
    std::vector<Node*> inputs(proto.input_size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (proto.input(i).empty()) continue;
      ASSIGN_OR_RETURN(inputs[i], Find(proto.input(i)));
    }
    builder_.set_source(NameOf(proto));
    ASSIGN_OR_RETURN(Node * result, ImportNode(proto, inputs, opset, builder_, tensors_));
    for (int i = 1; i < proto.output_size(); ++i) extra_outputs_[proto.output(i)] = Describe(proto);
    if (!initializers_.contains(proto.output(0)) &&
        values_.try_emplace(proto.output(0), result).second)
      return {};
    return Invalid(Quoted(proto.output(0)), " is defined twice");
  }

  Graph graph_;
  Builder builder_{graph_};
  TensorImporter tensors_;
  const InputShapes& shapes_;
  absl::flat_hash_map<std::string, const onnx::TensorProto*> initializers_;
  absl::flat_hash_map<std::string, Node*> values_;
  absl::flat_hash_map<std::string, std::string> extra_outputs_;
  absl::flat_hash_map<std::string, Dim> symbols_;
  std::set<std::string> taken_;
};

}  // namespace

StatusOr<Graph> ImportOnnx(std::string_view bytes, const Path& folder, const InputShapes& shapes) {
  onnx::ModelProto model;
  if (bytes.size() > INT_MAX) return Invalid("it is past ONNX's limit of 2 GiB");
  if (!model.ParseFromArray(bytes.data(), bytes.size()) || !model.has_graph()) {
    return Invalid("it is not an ONNX model, or is cut short");
  }
  ASSIGN_OR_RETURN(const int opset, FindOpset(model));
  return Importer(folder, shapes).Run(model.graph(), opset);
}

}  // namespace detfuse
