#include "frontend/onnx_ops.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/ops.h"

namespace detfuse {
namespace {

using Proto = onnx::AttributeProto;

// One node being imported. Every attribute must be read: an unknown one might change the answer.
class Import {
 public:
  Import(const onnx::NodeProto& proto, const std::vector<Node*>& inputs, int opset,
         Builder& builder, TensorImporter& tensors)
      : inputs(inputs), opset(opset), builder(builder), tensors(tensors) {
    for (const Proto& attribute : proto.attribute()) unread_[attribute.name()] = &attribute;
  }

  const std::vector<Node*>& inputs;
  const int opset;
  Builder& builder;
  TensorImporter& tensors;

  Node* Optional(size_t i) const { return i < inputs.size() ? inputs[i] : nullptr; }
  Node* Scalar(float value) const { return builder.Constant(Tensor::Scalar(value)); }
  StatusOr<Node*> Add(std::string_view op, std::vector<Node*> operands,
                      Attributes attributes = {}) const {
    return builder.Add(Op(op), std::move(operands), std::move(attributes));
  }

  const Proto* Read(const std::string& name, Proto::AttributeType type) {
    const auto found = unread_.find(name);
    if (found == unread_.end() || found->second->type() != type) return nullptr;
    return unread_.extract(found).mapped();
  }
  int64_t Int(const std::string& name, int64_t fallback) {
    const Proto* found = Read(name, Proto::INT);
    return found ? found->i() : fallback;
  }
  float Float(const std::string& name, float fallback) {
    const Proto* found = Read(name, Proto::FLOAT);
    return found ? found->f() : fallback;
  }
  Ints List(const std::string& name, const Ints& fallback) {
    const Proto* found = Read(name, Proto::INTS);
    return found ? Ints(found->ints().begin(), found->ints().end()) : fallback;
  }
  StatusOr<std::string> Word(const std::string& name, const std::vector<std::string>& words) {
    const Proto* found = Read(name, Proto::STRING);
    if (found == nullptr || found->s().empty()) return words[0];
    if (std::ranges::count(words, found->s()) > 0) return found->s();
    return Invalid(name, " is ", Quoted(found->s()), " but must be one of ", Join(words, ", "));
  }

  Status CheckAllRead() const {
    if (unread_.empty()) return {};
    return Invalid("attribute ", Quoted(unread_.begin()->first),
                   " is not supported, or has the wrong type");
  }

 private:
  std::map<std::string, const Proto*> unread_;
};

StatusOr<Attributes> WindowAttributes(Import& node) {
  if (const Type& map = node.inputs[0]->type; map.rank() != 4) {
    return Invalid("only 2-D windows are supported, and the input is ", map);
  }
  ASSIGN_OR_RETURN(const std::string mode,
                   node.Word("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
  const Ints pads = node.List("pads", Ints(4));
  if (mode != "NOTSET" && pads != Ints(4)) return Invalid("it has both pads and auto_pad");
  return Attributes{{"strides", node.List("strides", {1, 1})},
                    {"dilations", node.List("dilations", {1, 1})},
                    {"pads", pads},
                    {"padding", mode == "SAME_UPPER"   ? "same_upper"
                                : mode == "SAME_LOWER" ? "same_lower"
                                                       : "explicit"}};
}

StatusOr<Node*> Conv(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, WindowAttributes(node));
  attributes["groups"] = node.Int("group", 1);
  ASSIGN_OR_RETURN(Node * conv, node.Add("conv", {node.inputs[0], node.inputs[1]}, attributes));
  const Shape& filter = node.inputs[1]->type.shape;
  const Ints taps = node.List("kernel_shape", {});
  const auto agrees = [&](int i) { return filter[2 + i].constant().value_or(taps[i]) == taps[i]; };
  if (!taps.empty() && (taps.size() != 2 || !agrees(0) || !agrees(1))) {
    return Invalid("kernel_shape is ", Bracketed(taps), " but the filter is ", Bracketed(filter));
  }
  return node.Optional(2) ? node.Add("bias_add", {conv, node.inputs[2]}) : conv;
}

StatusOr<Node*> MaxPool(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, WindowAttributes(node));
  attributes["kernel"] = node.List("kernel_shape", {});
  attributes["ceil"] = node.Int("ceil_mode", 0) != 0;
  node.Int("storage_order", 0);  // It orders only the indices, which are not supported.
  return node.Add("max_pool", node.inputs, attributes);
}

StatusOr<Node*> RoiAlign(Import& node) {
  std::vector<std::string> shifts = {"output_half_pixel", "half_pixel"};
  if (node.opset >= 16) std::ranges::reverse(shifts);
  ASSIGN_OR_RETURN(const std::string shift, node.Word("coordinate_transformation_mode", shifts));
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"avg", "max"}));
  return node.Add("roi_align", {node.inputs[1], node.inputs[2], node.inputs[0]},
                  {{"size", Ints{node.Int("output_height", 1), node.Int("output_width", 1)}},
                   {"scale", node.Float("spatial_scale", 1)},
                   {"ratio", std::max<int64_t>(node.Int("sampling_ratio", 0), 0)},
                   {"aligned", shift == "half_pixel"},
                   {"mode", mode == "max" ? "max_corner" : "avg"}});
}

StatusOr<Node*> BatchNorm(Import& node) {
  if (node.Int("training_mode", 0) != 0)
    return Invalid("it is in training mode; export after eval()");
  node.Float("momentum", 0);
  std::vector<Node*> operands = node.inputs;
  operands.push_back(node.Scalar(node.Float("epsilon", 1e-5f)));
  return node.Add("batch_norm", operands);
}

StatusOr<Node*> Clip(Import& node) {
  const DType type = node.inputs[0]->type.dtype;
  const float largest = type == DType::kF16    ? 65504
                        : type == DType::kBF16 ? 0x1.fep127f
                                               : std::numeric_limits<float>::max();
  Node* low = node.Optional(1) ? node.inputs[1] : node.Scalar(node.Float("min", -largest));
  Node* high = node.Optional(2) ? node.inputs[2] : node.Scalar(node.Float("max", largest));
  return node.Add("clip", {node.inputs[0], low, high});
}

StatusOr<Node*> LeakyRelu(Import& node) {
  return node.Add("prelu", {node.inputs[0], node.Scalar(node.Float("alpha", 0.01f))});
}

StatusOr<Node*> HardSigmoid(Import& node) {
  return node.Add("hard_sigmoid", {node.inputs[0], node.Scalar(node.Float("alpha", 0.2f)),
                                   node.Scalar(node.Float("beta", 0.5f))});
}

StatusOr<Node*> Concat(Import& node) {
  const Proto* axis = node.Read("axis", Proto::INT);
  if (axis == nullptr) return Invalid("it has no axis");
  if (std::ranges::count(node.inputs, nullptr) > 0) return Invalid("an input has no name");
  const int64_t along = axis->i() + (axis->i() < 0 ? node.inputs[0]->type.rank() : 0);
  return node.Add("concat", node.inputs, {{"axis", along}});
}

StatusOr<Node*> Transpose(Import& node) {
  Ints reversed(node.inputs[0]->type.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return node.Add("transpose", node.inputs, {{"perm", node.List("perm", reversed)}});
}

StatusOr<Node*> Constant(Import& node) {
  onnx::TensorProto made;
  const onnx::TensorProto* value = &made;
  if (const Proto* tensor = node.Read("value", Proto::TENSOR)) {
    value = &tensor->t();
  } else if (const Proto* number = node.Read("value_float", Proto::FLOAT)) {
    return node.Scalar(number->f());
  } else if (const Proto* numbers = node.Read("value_floats", Proto::FLOATS)) {
    made.set_data_type(onnx::TensorProto::FLOAT);
    made.add_dims(numbers->floats_size());
    *made.mutable_float_data() = numbers->floats();
  } else if (const Proto* integer = node.Read("value_int", Proto::INT)) {
    made.set_data_type(onnx::TensorProto::INT64);
    made.add_int64_data(integer->i());
  } else if (const Proto* integers = node.Read("value_ints", Proto::INTS)) {
    made.set_data_type(onnx::TensorProto::INT64);
    made.add_dims(integers->ints_size());
    *made.mutable_int64_data() = integers->ints();
  } else {
    return Invalid("it has no dense numeric value");
  }
  ASSIGN_OR_RETURN(const Tensor tensor, node.tensors.Import(*value));
  return node.builder.Constant(tensor);
}

struct Rule {
  size_t required, allowed;  // Inputs.
  std::function<StatusOr<Node*>(Import&)> build;
};

Rule SameAs(std::string_view op) {
  const size_t count = Op(op).min_operands;
  return {count, count, [op](Import& node) { return node.Add(op, node.inputs); }};
}

const std::map<std::string, Rule>& Rules() {
  static const std::map<std::string, Rule> rules = {
      {"Add", SameAs("add")},
      {"BatchNormalization", {5, 5, BatchNorm}},
      {"Clip", {1, 3, Clip}},
      {"Concat", {1, SIZE_MAX, Concat}},
      {"Constant", {0, 0, Constant}},
      {"Conv", {2, 3, Conv}},
      {"Div", SameAs("div")},
      {"HardSigmoid", {1, 1, HardSigmoid}},
      {"HardSwish", SameAs("hard_swish")},
      {"Identity", {1, 1, [](Import& node) { return node.inputs[0]; }}},
      {"LeakyRelu", {1, 1, LeakyRelu}},
      {"MaxPool", {1, 1, MaxPool}},
      {"Mul", SameAs("mul")},
      {"PRelu", SameAs("prelu")},
      {"Relu", SameAs("relu")},
      {"RoiAlign", {3, 3, RoiAlign}},
      {"Sigmoid", SameAs("sigmoid")},
      {"Sub", SameAs("sub")},
      {"Tanh", SameAs("tanh")},
      {"Transpose", {1, 1, Transpose}},
  };
  return rules;
}

}  // namespace

Status CheckSupported(const onnx::NodeProto& proto) {
  if (!proto.domain().empty() && proto.domain() != "ai.onnx") {
    return Invalid("operators of the domain ", Quoted(proto.domain()), " are not supported");
  }
  if (Rules().contains(proto.op_type())) return {};
  return Invalid("this operator is not supported; these are: ",
                 Join(Rules(), ", ", [](const auto& rule) { return rule.first; }));
}

StatusOr<Node*> ImportNode(const onnx::NodeProto& proto, const std::vector<Node*>& inputs,
                           int opset, Builder& builder, TensorImporter& tensors) {
  const Rule& rule = Rules().at(proto.op_type());
  if (inputs.size() > rule.allowed) {
    return Invalid("it has ", inputs.size(), " inputs but takes at most ", rule.allowed);
  }
  Import node(proto, inputs, opset, builder, tensors);
  for (size_t i = 0; i < rule.required; ++i) {
    if (node.Optional(i) == nullptr) return Invalid("input ", i, " is missing");
  }
  ASSIGN_OR_RETURN(Node * result, rule.build(node));
  RETURN_IF_ERROR(node.CheckAllRead());
  return result;
}

}  // namespace detfuse
