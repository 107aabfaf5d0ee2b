// One ONNX node as it is imported, and the rules that import each operator.
#pragma once

#include <functional>

#include "frontend/onnx/doubles.h"
#include "frontend/onnx/extents.h"
#include "frontend/onnx/selections.h"
#include "frontend/onnx/tensor.h"
#include "ops/handles.h"

namespace detfuse {

/// What the nodes of one model share.
struct ImportState {
  StatusOr<Node*> Constant(const onnx::TensorProto& proto, std::string name = "");
  Dim NewSymbol(std::string hint);
  /// For an extent that only a run can tell.
  Dim Unknown() { return NewSymbol(Cat("s", symbols.size())); }

  int opset;
  /// Whether a part may start at any node, so that no view is folded into one of an earlier node.
  bool for_partition;
  Builder builder;
  TensorImporter tensors;
  std::set<std::string> symbols = {};
  ExtentFolder extents{builder, symbols};
  Doubles doubles{builder};
  Selections selections{builder, symbols, !for_partition};
};

/// Counts a negative axis from the end.
StatusOr<int64_t> NormalAxis(int64_t axis, int rank);
/// The same for a list, in which no axis may be repeated.
StatusOr<Ints> NormalAxes(Ints axes, int rank);

/// Every attribute must be read: an unknown one might change the answer.
class Import {
 public:
  using Proto = onnx::AttributeProto;

  /// An input that was left out is null.
  Import(const onnx::NodeProto& proto, std::vector<Node*> inputs, ImportState& state);

  const onnx::NodeProto& proto;
  const std::vector<Node*> inputs;
  const int opset;
  ImportState& state;
  std::vector<Node*> later_outputs;  // A rule returns the first.

  Node* Optional(size_t i) const { return i < inputs.size() ? inputs[i] : nullptr; }
  const Shape& shape(size_t i = 0) const { return inputs[i]->type.shape; }
  int rank(size_t i = 0) const { return inputs[i]->type.rank(); }
  DType dtype() const { return inputs[0]->type.dtype; }
  /// An operator that becomes several ops rounds only the result of the last.
  DType TypeOfStep(bool last) const { return last || !IsFloat(dtype()) ? dtype() : DType::kF32; }
  /// The elements of an input, which must follow from constants and shapes.
  StatusOr<Shape> Extents(size_t i) const;
  /// The same, from constants alone.
  StatusOr<Ints> Integers(size_t i) const;
  StatusOr<Numbers> Floats(size_t i) const;

  // These fold what is known at import.
  Node* Scalar(float value) const { return state.builder.Constant(Tensor::Scalar(value)); }
  StatusOr<Node*> Add(OpId op, std::vector<Node*> operands, Attributes attributes = {},
                      std::optional<DType> dtype = {}) const;
  StatusOr<Node*> Reshape(Node* x, Shape to) const {
    return Add(op::kReshape, {x}, {{attr::kShape, std::move(to)}});
  }
  StatusOr<Node*> Expand(Node* x, Shape to) const {
    return Add(op::kExpand, {x}, {{attr::kShape, std::move(to)}});
  }
  StatusOr<Node*> Transpose(Node* x, Ints perm) const {
    return Add(op::kTranspose, {x}, {{attr::kPerm, std::move(perm)}});
  }
  StatusOr<Node*> Slice(Node* x, int64_t axis, const Dim& start, const Dim& count,
                        int64_t step = 1) const;
  /// A vector, shaped to run along `axis` of the first input.
  StatusOr<Node*> Along(Node* vector, int axis) const;

  const Proto* Read(const std::string& name, Proto::AttributeType type);
  int64_t Int(const std::string& name, int64_t fallback);
  float Float(const std::string& name, float fallback);
  Ints List(const std::string& name, const Ints& fallback);
  /// The attribute `axis`, as an axis of the first input.
  StatusOr<int64_t> Axis(int64_t fallback) { return NormalAxis(Int("axis", fallback), rank()); }
  /// The first of `words` is the default.
  StatusOr<std::string> Word(const std::string& name, const std::vector<std::string>& words);
  /// A list that is an attribute in early opsets and input `i` in later ones. It may be absent.
  StatusOr<Ints> ListOrInput(const std::string& name, size_t i);

  Status CheckAllRead() const;

 private:
  bool IsOwn(const Node& value) const;

  std::map<std::string, const Proto*> unread_;
};

/// The shape without these axes or, if it `keeps` them, with 1 for their extents.
Shape Reduced(const Shape& shape, const Ints& axes, bool keeps);

inline constexpr size_t kAnyInputs = SIZE_MAX;

struct OnnxRule {
  size_t required, allowed;  // Inputs.
  std::function<StatusOr<Node*>(Import&)> build;
  std::string becomes, limits = {};  // For the manual.
};

/// By operator, or `domain::operator` outside the default domain.
using OnnxRules = std::map<std::string, OnnxRule>;

OnnxRules WindowRules();
OnnxRules RoiRules();
OnnxRules MathRules();
OnnxRules ReductionRules();
OnnxRules ShapeRules();
OnnxRules IndexRules();
OnnxRules RankingRules();
OnnxRules SamplingRules();
OnnxRules QuantisedRules();
OnnxRules EinsumRules();

/// `If` and `Loop` are listed, but the importer does their work.
const OnnxRules& AllOnnxRules();

/// Its key in those rules.
std::string OperatorOf(const onnx::NodeProto& proto);

/// Builds the outputs of a supported node; perhaps not all of them. An input left out is null.
StatusOr<std::vector<Node*>> ImportNode(const onnx::NodeProto& proto, std::vector<Node*> inputs,
                                        ImportState& state);

/// Partial types, for as many of the first results as the operator's definition tells. What only a
/// run can tell is a new symbol. An input that has no type is null.
std::vector<Type> OpaqueTypes(Import node);

}  // namespace detfuse
