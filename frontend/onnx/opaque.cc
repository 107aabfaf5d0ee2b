// The rules that import a node as opaque, so that those after it can still be imported.
#include "absl/strings/str_split.h"
#include "frontend/onnx/node.h"

namespace detfuse {
namespace {

using Types = StatusOr<std::vector<Type>>;

Types Of(DType dtype, Shape shape) { return std::vector{Type{dtype, std::move(shape)}}; }

Types OfRank(Import& node, int64_t rank) {
  Shape shape;
  while (std::ssize(shape) < rank) shape.push_back(node.state.Unknown());
  return Of(node.dtype(), shape);
}

Types Gather(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  Shape shape = node.shape();
  shape.insert(shape.erase(shape.begin() + axis), node.shape(1).begin(), node.shape(1).end());
  return Of(node.dtype(), shape);
}

Types GatherNd(Import& node) {
  Shape shape = node.shape(1);
  const int64_t depth = shape.empty() ? -1 : shape.back().constant().value_or(-1);
  if (depth < 0 || depth > node.rank() || node.Int("batch_dims", 0) != 0)
    return InvalidArgumentError("");
  shape.insert(shape.erase(shape.end() - 1), node.shape().begin() + depth, node.shape().end());
  return Of(node.dtype(), shape);
}

Types TopK(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(-1));
  Shape shape = node.shape();
  shape[axis] = node.state.Unknown();
  return std::vector<Type>{{node.dtype(), shape}, {DType::kI64, shape}};
}

Types Slice(Import& node) {
  StatusOr<Ints> axes = node.Optional(3) ? node.Integers(3) : InvalidArgumentError("");
  if (axes.ok()) axes = NormalAxes(*axes, node.rank());
  Shape shape = node.shape();
  for (const int64_t axis : axes.value_or(AllAxes(node.rank()))) shape[axis] = node.state.Unknown();
  return Of(node.dtype(), shape);
}

Types Reshape(Import& node) {
  const int64_t length = node.rank(1) == 1 ? node.shape(1)[0].constant().value_or(-1) : -1;
  if (length < 0 || length > kMaxRank) return InvalidArgumentError("");
  return OfRank(node, std::max<int64_t>(length, node.proto.op_type == "Expand" ? node.rank() : 0));
}

Types Reduce(Import& node) {
  const bool picks = node.proto.op_type.starts_with("Arg"), keeps = node.Int("keepdims", 1) != 0;
  const bool untyped = node.inputs.size() > 1 && !node.inputs[1] && !node.proto.input[1].empty();
  if (untyped || node.Int("noop_with_empty_axes", 0) != 0) return InvalidArgumentError("");
  ASSIGN_OR_RETURN(Ints axes, picks ? Ints{node.Int("axis", 0)} : node.ListOrInput("axes", 1));
  ASSIGN_OR_RETURN(axes, NormalAxes(axes, node.rank()));
  return Of(picks ? DType::kI64 : node.dtype(),
            Reduced(node.shape(), axes.empty() ? AllAxes(node.rank()) : axes, keeps));
}

struct Rule {
  const char* operators;
  size_t typed;  // How many of the first inputs it needs.
  Types (*types)(Import&);
};

constexpr Rule kRules[] = {
    {"Celu Cos CumSum Elu Erf Gelu Hardmax LRN LayerNormalization LogSoftmax LpNormalization Mish "
     "Scatter ScatterElements ScatterND Selu Sign Sin Softplus Softsign",
     1, [](Import& node) { return Of(node.dtype(), node.shape()); }},
    {"AveragePool Conv ConvTranspose MaxPool Pad Resize Tile Upsample", 1,
     [](Import& node) { return OfRank(node, node.rank()); }},
    {"ArgMax ArgMin ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", 1,
     Reduce},
    {"Expand Reshape", 2, Reshape},
    {"Gather", 2, Gather},
    {"GatherElements", 2, [](Import& node) { return Of(node.dtype(), node.shape(1)); }},
    {"GatherND", 2, GatherNd},
    {"NonMaxSuppression", 0,
     [](Import& node) { return Of(DType::kI64, {node.state.Unknown(), 3}); }},
    {"NonZero", 1,
     [](Import& node) {
       return Of(DType::kI64, {std::max(node.rank(), 1), node.state.Unknown()});
     }},
    {"Range", 1, [](Import& node) { return OfRank(node, 1); }},
    {"Slice", 1, Slice},
    {"TopK", 1, TopK}};

}  // namespace

std::vector<Type> OpaqueTypes(Import node) {
  const std::string op = OperatorOf(node.proto);
  for (const auto& [operators, typed, types] : kRules) {
    const std::vector<std::string> names = absl::StrSplit(operators, ' ');
    if (!Contains(names, op)) continue;
    for (size_t i = 0; i < typed; ++i) {
      if (!node.Optional(i)) return {};
    }
    return types(node).value_or(std::vector<Type>());
  }
  return {};
}

}  // namespace detfuse
