#include "frontend/onnx_ops.h"

namespace detfuse {

const OnnxRules& AllOnnxRules() {
  static const OnnxRules rules = [] {
    OnnxRules all = {
        {"If", {1, 1, nullptr, "", "The condition must follow from constants and fixed sizes"}}};
    for (const auto family :
         {WindowRules, RoiRules, MathRules, ReductionRules, ShapeRules, IndexRules})
      all.merge(family());
    return all;
  }();
  return rules;
}

std::string OperatorOf(const onnx::NodeProto& proto) {
  if (proto.domain().empty() || proto.domain() == "ai.onnx") return proto.op_type();
  // mmdeploy writes mmcv's operators under its own name.
  const bool borrowed =
      proto.domain() == "mmdeploy" && AllOnnxRules().contains("mmcv::" + proto.op_type());
  return Cat(borrowed ? "mmcv" : proto.domain(), "::", proto.op_type());
}

StatusOr<std::vector<Node*>> ImportNode(const onnx::NodeProto& proto, std::vector<Node*> inputs,
                                        ImportState& state) {
  const OnnxRule& rule = AllOnnxRules().at(OperatorOf(proto));
  if (inputs.size() > rule.allowed)
    return Invalid("it has ", inputs.size(), " inputs but takes at most ", rule.allowed);
  if (proto.output_size() == 0) return Invalid("it has no output");
  Import node(proto, std::move(inputs), state);
  const size_t needed =
      rule.allowed == kAnyInputs ? std::max(node.inputs.size(), rule.required) : rule.required;
  for (size_t i = 0; i < needed; ++i) {
    if (node.Optional(i) == nullptr) return Invalid("input ", i, " is missing");
  }
  ASSIGN_OR_RETURN(Node * first, rule.build(node));
  RETURN_IF_ERROR(node.CheckAllRead());
  node.later_outputs.insert(node.later_outputs.begin(), first);
  return std::move(node.later_outputs);
}

}  // namespace detfuse
