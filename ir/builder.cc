#include "ir/builder.h"

#include <algorithm>

#include "ir/verifier.h"

namespace detfuse {

StatusOr<Node*> Builder::Input(std::string name, Type type) {
  Node node{.op = &InputOp(), .type = std::move(type), .name = std::move(name)};
  RETURN_IF_ERROR(InferShape(node).status());
  const auto after_inputs = std::ranges::find_if(
      graph_.nodes, [](const Node& other) { return !other.is(OpKind::kInput); });
  return &*graph_.nodes.insert(after_inputs, std::move(node));
}

Node* Builder::Constant(Tensor value, std::string name) {
  Node node{.op = &ConstantOp(),
            .type = {value.dtype, ToShape(value.shape)},
            .name = std::move(name),
            .value = std::move(value)};
  return &*graph_.nodes.insert(position_, std::move(node));
}

StatusOr<Node*> Builder::Opaque(std::vector<Node*> operands, Type type) {
  return Insert({&OpaqueOp(), std::move(operands), {}, std::move(type), "", source_});
}

StatusOr<Node*> Builder::Add(const OpDef& op, std::vector<Node*> operands, Attributes attributes,
                             std::optional<DType> dtype) {
  for (const AttributeDef& def : op.attributes) attributes.try_emplace(def.name, def.value);
  Node node{&op, std::move(operands), std::move(attributes), {}, "", source_};
  if (std::ssize(node.operands) > op.data_operand) {
    node.type.dtype = node.operands[op.data_operand]->type.dtype;
  }
  node.type.dtype = dtype.value_or(op.result.value_or(node.type.dtype));
  return Insert(std::move(node));
}

StatusOr<Node*> Builder::Insert(Node node) {
  ASSIGN_OR_RETURN(node.type.shape, InferShape(node));
  return &*graph_.nodes.insert(position_, std::move(node));
}

}  // namespace detfuse
