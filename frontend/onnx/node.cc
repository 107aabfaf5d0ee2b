#include "frontend/onnx/node.h"

#include <algorithm>

#include "frontend/onnx/cut.h"
#include "ops/ops.h"
#include "ops/view_builder.h"
#include "passes/analysis/translator.h"

namespace detfuse {

StatusOr<Node*> ImportState::Constant(const onnx::TensorProto& proto, std::string name) {
  ASSIGN_OR_RETURN(const Tensor tensor, tensors.Import(proto));
  Node* constant = builder.Constant(tensor, std::move(name));
  return proto.data_type == onnx::TensorProto::DOUBLE ? doubles.Adopt(*constant) : constant;
}

Dim ImportState::NewSymbol(std::string hint) {
  return Dim::Symbol(FreshSymbol(std::move(hint), symbols));
}

Import::Import(const onnx::NodeProto& proto, std::vector<Node*> inputs, ImportState& state)
    : proto(proto),
      inputs(std::move(inputs)),
      opset(proto.opset != 0 ? proto.opset : state.opset),
      state(state) {
  for (const Proto& attribute : proto.attribute) unread_[attribute.name] = &attribute;
}

StatusOr<Shape> Import::Extents(size_t i) const {
  if (std::optional<Shape> values = KnownElements(*inputs[i])) return *std::move(values);
  return InvalidArgumentError(
      "input ", i, ", ", Quoted(proto.input[i]),
      ", must follow from constants and shapes, but is computed at run time");
}

StatusOr<Ints> Import::Integers(size_t i) const {
  if (const std::optional<Shape> values = KnownElements(*inputs[i]); values && IsConstant(*values))
    return Evaluate(*values, {});
  return InvalidArgumentError("input ", i, ", ", Quoted(proto.input[i]),
                              ", must be a short list of constant integers");
}

StatusOr<Numbers> Import::Floats(size_t i) const {
  if (inputs[i]->is(OpKind::kConstant)) return ToVector<float>(inputs[i]->value);
  return InvalidArgumentError("input ", i, ", ", Quoted(proto.input[i]), ", must be a constant");
}

// Whether it needs nothing but this node's inputs.
bool Import::IsOwn(const Node& value) const {
  return value.is(OpKind::kConstant) || Contains(inputs, &value) ||
         (value.source == NameOf(proto) &&
          std::ranges::all_of(value.operands, [&](const Node* it) { return IsOwn(*it); }));
}

StatusOr<Node*> Import::Add(OpId op, std::vector<Node*> operands, Attributes attributes,
                            std::optional<DType> dtype) const {
  ASSIGN_OR_RETURN(Node * node,
                   state.builder.Add(Op(op), std::move(operands), std::move(attributes), dtype));
  ASSIGN_OR_RETURN(Node * simpler,
                   node->is(OpKind::kView) ? FoldView(state.builder, *node) : nullptr);
  const bool folds =
      simpler && (!state.for_partition || IsOwn(*simpler) || state.selections.Picks(*simpler));
  return state.extents.Fold(folds ? simpler : node);
}

StatusOr<Node*> Import::Slice(Node* x, int64_t axis, const Dim& start, const Dim& count,
                              int64_t step) const {
  return Add(op::kSlice, {x},
             {{attr::kAxis, axis},
              {attr::kStart, start},
              {attr::kCount, count},
              {attr::kStep, count == 1 ? 1 : step}});
}

StatusOr<Node*> Import::Along(Node* vector, int axis) const {
  if (vector->type.rank() != 1)
    return InvalidArgumentError("it needs a vector, not ", vector->type);
  Shape to(rank() - axis, 1);
  to[0] = shape()[axis];
  return Reshape(vector, to);
}

const Import::Proto* Import::Read(const std::string& name, Proto::AttributeType type) {
  const auto found = unread_.find(name);
  if (found == unread_.end() || found->second->type != type) return nullptr;
  return unread_.extract(found).mapped();
}

int64_t Import::Int(const std::string& name, int64_t fallback) {
  const Proto* found = Read(name, Proto::INT);
  return found ? found->i : fallback;
}

float Import::Float(const std::string& name, float fallback) {
  const Proto* found = Read(name, Proto::FLOAT);
  return found ? found->f : fallback;
}

Ints Import::List(const std::string& name, const Ints& fallback) {
  const Proto* found = Read(name, Proto::INTS);
  return found ? found->ints : fallback;
}

StatusOr<std::string> Import::Word(const std::string& name, const std::vector<std::string>& words) {
  const Proto* found = Read(name, Proto::STRING);
  if (found == nullptr || found->s.empty()) return words[0];
  if (Contains(words, found->s)) return found->s;
  return InvalidArgumentError(name, " is ", Quoted(found->s), " but must be one of ",
                              Join(words, ", "));
}

StatusOr<Ints> Import::ListOrInput(const std::string& name, size_t i) {
  return Optional(i) ? Integers(i) : List(name, {});
}

Status Import::CheckAllRead() const {
  if (unread_.empty()) return {};
  return InvalidArgumentError("attribute ", Quoted(unread_.begin()->first),
                              " is not supported, or has the wrong type");
}

StatusOr<int64_t> NormalAxis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank)
    return InvalidArgumentError("there is no axis ", axis, " in rank ", rank);
  return axis < 0 ? axis + rank : axis;
}

StatusOr<Ints> NormalAxes(Ints axes, int rank) {
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    ASSIGN_OR_RETURN(*axis, NormalAxis(*axis, rank));
    if (std::find(axes.begin(), axis, *axis) != axis)
      return InvalidArgumentError("axis ", *axis, " is given twice");
  }
  return axes;
}

Shape Reduced(const Shape& shape, const Ints& axes, bool keeps) {
  Shape rest;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (keeps || !Contains(axes, axis)) rest.push_back(Contains(axes, axis) ? 1 : shape[axis]);
  }
  return rest;
}

}  // namespace detfuse
