// Operators that make constants and lists of sizes, or change a shape.
#include <algorithm>

#include "frontend/onnx/node.h"
#include "ir/verifier.h"
#include "ops/samplers.h"

namespace detfuse {
namespace {

using Proto = Import::Proto;

StatusOr<Node*> Constant(Import& node) {
  Builder& builder = node.state.builder;
  if (const Proto* it = node.Read("value", Proto::TENSOR)) return node.state.Constant(it->t);
  if (const Proto* it = node.Read("value_float", Proto::FLOAT)) return node.Scalar(it->f);
  if (const Proto* it = node.Read("value_int", Proto::INT))
    return builder.Constant(Tensor::Integers({it->i}, {}));
  if (const Proto* it = node.Read("value_ints", Proto::INTS))
    return builder.Constant(Tensor::Integers(it->ints, {std::ssize(it->ints)}));
  const Proto* numbers = node.Read("value_floats", Proto::FLOATS);
  if (!numbers) return InvalidArgumentError("it has no dense numeric value");
  return node.state.Constant({.data_type = onnx::TensorProto::FLOAT,
                              .dims = {std::ssize(numbers->floats)},
                              .float_data = numbers->floats});
}

StatusOr<Node*> ConstantOfShape(Import& node) {
  const Proto* stated = node.Read("value", Proto::TENSOR);
  ASSIGN_OR_RETURN(Node * value, stated ? node.state.Constant(stated->t) : node.Scalar(0));
  ASSIGN_OR_RETURN(Node * scalar, node.Reshape(value, {}));
  ASSIGN_OR_RETURN(const Shape shape, node.Extents(0));
  ASSIGN_OR_RETURN(Node * filled, node.Expand(scalar, shape));
  return node.state.doubles.Holds(value) ? node.state.doubles.Adopt(*filled) : filled;
}

StatusOr<Node*> ShapeOf(Import& node) {
  const int64_t rank = node.rank();
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(node.Int("start", 0)),
                end = std::max(bound(node.Int("end", rank)), start);
  return node.state.extents.Make({node.shape().begin() + start, node.shape().begin() + end},
                                 {end - start});
}

StatusOr<Node*> Range(Import& node) {
  Shape bounds;
  for (const size_t i : {0, 1, 2}) {
    ASSIGN_OR_RETURN(const Shape value, node.Extents(i));
    if (value.size() != 1) return InvalidArgumentError("input ", i, " is not a scalar");
    bounds.push_back(value[0]);
  }
  const int64_t sign = bounds[2].constant().value_or(0) < 0 ? -1 : 1,
                step = (bounds[2] * sign).constant().value_or(0);
  const std::optional<int64_t> count =
      step > 0 ? Max(CeilDiv((bounds[1] - bounds[0]) * sign, step), 0).constant() : std::nullopt;
  constexpr int64_t kLongest = 1 << 16;
  if (!count || *count > kLongest)
    return InvalidArgumentError("its length must be fixed, and at most ", kLongest);
  Shape values;
  for (int64_t i = 0; i < *count; ++i) values.push_back(bounds[0] + bounds[2] * i);
  return node.state.extents.Make(values, {*count}, node.inputs[0]->type.dtype);
}

// torch spells `repeat_interleave` with this.
StatusOr<Node*> OneHot(Import& node) {
  ASSIGN_OR_RETURN(const Ints indices, node.Integers(0));
  ASSIGN_OR_RETURN(const Ints depth, node.Integers(1));
  ASSIGN_OR_RETURN(const Shape choices, node.Extents(2));
  if (node.Int("axis", -1) != -1 || depth.size() != 1 || choices.size() != 2 || depth[0] < 1 ||
      std::max(SaturatingMul(depth[0], indices.size()), depth[0]) > int64_t{kMaxListedExtents}) {
    return InvalidArgumentError(
        "it is supported only for a short list of sizes, along the last axis");
  }
  Shape values, shape = node.shape();
  for (const int64_t index : indices) {
    for (int64_t i = 0; i < depth[0]; ++i)
      values.push_back(choices[index == i || index == i - depth[0]]);
  }
  shape.emplace_back(depth[0]);
  return node.state.extents.Make(values, shape, node.inputs[2]->type.dtype);
}

// What the extents of `from` leave once those of `to` are taken out. Equal ones cancel, so the
// answer is plain, and holds when they are 0.
Dim Remainder(Shape from, const Shape& to) {
  Dim divisor = 1;
  for (const Dim& extent : to) {
    if (const auto twin = std::ranges::find(from, extent); twin != from.end()) {
      from.erase(twin);
    } else {
      divisor = divisor * extent;
    }
  }
  return Quotient(Product(from), divisor);
}

StatusOr<Node*> Reshape(Import& node) {
  ASSIGN_OR_RETURN(Shape shape, node.Extents(1));
  const bool copies = node.Int("allowzero", 0) == 0;
  for (int axis = 0; copies && axis < std::min<int>(shape.size(), node.rank()); ++axis) {
    if (shape[axis] == 0) shape[axis] = node.shape()[axis];
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    Decision valid = Decision::Yes();
    *open = 1;
    RETURN_IF_ERROR(CheckShapeLimits(shape, valid));
    *open = Remainder(node.shape(), shape);
  }
  return node.Reshape(node.inputs[0], shape);
}

StatusOr<Node*> Flatten(Import& node) {
  const int64_t stated = node.Int("axis", 1);
  ASSIGN_OR_RETURN(const int64_t axis,
                   stated == node.rank() ? stated : NormalAxis(stated, node.rank()));
  const auto cut = node.shape().begin() + axis;
  return node.Reshape(node.inputs[0],
                      {Product({node.shape().begin(), cut}), Product({cut, node.shape().end()})});
}

StatusOr<Node*> Squeeze(Import& node) {
  ASSIGN_OR_RETURN(Ints axes, node.ListOrInput("axes", 1));
  ASSIGN_OR_RETURN(axes, NormalAxes(axes, node.rank()));
  if (axes.empty() && !IsConstant(node.shape())) {
    return InvalidArgumentError("it names no axes, so its rank would depend on the sizes of ",
                                node.inputs[0]->type);
  }
  Shape shape = Reduced(node.shape(), axes, false);
  if (axes.empty()) std::erase(shape, 1);
  return node.Reshape(node.inputs[0], shape);
}

StatusOr<Node*> Unsqueeze(Import& node) {
  ASSIGN_OR_RETURN(Ints axes, node.ListOrInput("axes", 1));
  ASSIGN_OR_RETURN(axes, NormalAxes(axes, node.rank() + axes.size()));
  std::ranges::sort(axes);
  Shape shape = node.shape();
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return node.Reshape(node.inputs[0], shape);
}

StatusOr<Node*> Expand(Import& node) {
  ASSIGN_OR_RETURN(const Shape shape, node.Extents(1));
  return node.Expand(node.inputs[0], shape);
}

StatusOr<Node*> Tile(Import& node) {
  ASSIGN_OR_RETURN(const Shape repeats, node.Extents(1));
  if (std::ssize(repeats) != node.rank())
    return InvalidArgumentError("it needs ", node.rank(), " repeats");
  Node* result = node.inputs[0];
  for (int axis = 0; axis < node.rank(); ++axis) {
    Shape whole = result->type.shape, apart = whole;
    whole[axis] = whole[axis] * repeats[axis];
    if (repeats[axis] == 1) continue;
    if (apart[axis] != 1) apart.insert(apart.begin() + axis, 1);
    ASSIGN_OR_RETURN(result, node.Reshape(result, apart));
    apart[axis] = repeats[axis];
    ASSIGN_OR_RETURN(result, node.Expand(result, apart));
    ASSIGN_OR_RETURN(result, node.Reshape(result, whole));
  }
  return result;
}

StatusOr<Node*> Transpose(Import& node) {
  const Ints axes = AllAxes(node.rank());
  return node.Transpose(node.inputs[0], node.List("perm", {axes.rbegin(), axes.rend()}));
}

StatusOr<Node*> Concat(Import& node) {
  const Proto* stated = node.Read("axis", Proto::INT);
  if (stated == nullptr) return InvalidArgumentError("it has no axis");
  ASSIGN_OR_RETURN(const int64_t axis, NormalAxis(stated->i, node.rank()));
  return node.Add(op::kConcat, node.inputs, {{attr::kAxis, axis}});
}

StatusOr<Node*> Dropout(Import& node) {
  node.Float("ratio", 0);
  node.Int("seed", 0);
  if (node.Optional(2) && KnownElements(*node.inputs[2]) != Shape{0})
    return InvalidArgumentError("it is in training mode; export after eval()");
  return node.inputs[0];
}

}  // namespace

OnnxRules ShapeRules() {
  const std::string sizes = "The sizes must follow from constants and shapes";
  return {
      {"Concat", {1, kAnyInputs, Concat, "concat"}},
      {"Constant", {0, 0, Constant, "", "Dense numeric values"}},
      {"ConstantOfShape", {1, 1, ConstantOfShape, "expand", sizes}},
      {"Dropout", {1, 3, Dropout, "", "Not in training mode, and without the mask"}},
      {"Expand", {2, 2, Expand, "expand", sizes}},
      {"Flatten", {1, 1, Flatten, "reshape"}},
      {"Identity", {1, 1, [](Import& node) { return node.inputs[0]; }, ""}},
      {"OneHot", {3, 3, OneHot, "", "Of a list of sizes"}},
      {"Range", {3, 3, Range, "", "Of whole numbers, with a fixed length"}},
      {"Reshape", {2, 2, Reshape, "reshape", sizes}},
      {"Shape", {1, 1, ShapeOf, ""}},
      {"Size",
       {1, 1, [](Import& node) { return node.state.extents.Make({Product(node.shape())}, {}); },
        ""}},
      {"Squeeze", {1, 2, Squeeze, "reshape", "It must name its axes if the shape is symbolic"}},
      {"Tile", {2, 2, Tile, "expand, reshape", sizes}},
      {"Transpose", {1, 1, Transpose, "transpose"}},
      {"Unsqueeze", {1, 2, Unsqueeze, "reshape"}},
  };
}

}  // namespace detfuse
