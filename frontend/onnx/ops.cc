// The table of the ONNX operators that detfuse imports.
#include "frontend/onnx/node.h"

namespace detfuse {
namespace {

// For a node with an input that is a float64 constant.
StatusOr<Node*> BuildOnDoubles(const OnnxRule& rule, Import& node) {
  static const std::set<std::string> kAware = {"Cast", "CastLike", "Shape", "Size"};
  static const std::set<std::string> kMoving = {"Concat",   "Expand",    "Flatten",  "Gather",
                                                "Identity", "Reshape",   "Slice",    "Squeeze",
                                                "Tile",     "Transpose", "Unsqueeze"};
  Doubles& doubles = node.state.doubles;
  const std::string op = OperatorOf(node.proto);
  if (kAware.contains(op)) return rule.build(node);
  if (!doubles.Holds(node.inputs[0])) {
    if (op != "Pow") return Doubles::Refusal();
    ASSIGN_OR_RETURN(Node * power, doubles.To(*node.inputs[1], DType::kF32));
    Import narrowed(node.proto, {node.inputs[0], power}, node.state);
    return rule.build(narrowed);
  }
  if (!kMoving.contains(op)) return doubles.Compute(op, node.inputs);
  ASSIGN_OR_RETURN(Node * moved, rule.build(node));
  return doubles.Adopt(*moved);
}

}  // namespace

const OnnxRules& AllOnnxRules() {
  static const OnnxRules rules = [] {
    OnnxRules all = {
        {"If",
         {1, 1, nullptr, "",
          "A condition that is known only at run time is supported [in some cases](counts.md#if)"}},
        {"Loop",
         {3, 3, nullptr, "paste_masks", "Only [the loop that pastes masks](counts.md#loop)"}}};
    for (const auto family : {WindowRules, RoiRules, MathRules, ReductionRules, ShapeRules,
                              IndexRules, RankingRules, SamplingRules, QuantisedRules, EinsumRules})
      all.merge(family());
    return all;
  }();
  return rules;
}

std::string OperatorOf(const onnx::NodeProto& proto) {
  if (proto.domain.empty() || proto.domain == "ai.onnx") return proto.op_type;
  // mmdeploy writes mmcv's operators under its own name.
  const bool borrowed =
      proto.domain == "mmdeploy" && AllOnnxRules().contains("mmcv::" + proto.op_type);
  return Cat(borrowed ? "mmcv" : proto.domain, "::", proto.op_type);
}

StatusOr<std::vector<Node*>> ImportNode(const onnx::NodeProto& proto, std::vector<Node*> inputs,
                                        ImportState& state) {
  const OnnxRule& rule = AllOnnxRules().at(OperatorOf(proto));
  if (inputs.size() > rule.allowed)
    return InvalidArgumentError("it has ", inputs.size(), " inputs but takes at most ",
                                rule.allowed);
  if (proto.output.empty()) return InvalidArgumentError("it has no output");
  Import node(proto, std::move(inputs), state);
  const size_t needed =
      rule.allowed == kAnyInputs ? std::max(node.inputs.size(), rule.required) : rule.required;
  for (size_t i = 0; i < needed; ++i) {
    if (node.Optional(i) == nullptr) return InvalidArgumentError("input ", i, " is missing");
  }
  const auto wide = std::ranges::find_if(
      node.inputs, [&](const Node* input) { return state.doubles.Holds(input); });
  ASSIGN_OR_RETURN(Node * first, wide == node.inputs.end()
                                     ? rule.build(node)
                                     : Annotate(BuildOnDoubles(rule, node),
                                                Quoted(proto.input[wide - node.inputs.begin()])));
  RETURN_IF_ERROR(node.CheckAllRead());
  node.later_outputs.insert(node.later_outputs.begin(), first);
  return std::move(node.later_outputs);
}

}  // namespace detfuse
