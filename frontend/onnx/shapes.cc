// Operators that make constants and lists of sizes, or change a shape.
#include <algorithm>
#include <cmath>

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

// How many steps it takes to cover `span`.
StatusOr<Dim> CountSteps(const Import& node, const Dim& span, const Dim& step) {
  const ExtentFolder& known = node.state.extents;
  if (step == 0) return InvalidArgumentError("its step is 0");
  const Dim sign = Dim(1) - known.Less(step, 0) * 2, stride = known.Greatest(step * sign, 1);
  return known.Greatest(Quotient(span * sign + stride - 1, stride), 0);
}

// The same for floats, as in ONNX Runtime: the span is rounded to fp32, and the quotient is not.
// So both are counted in a unit so small that the step is whole.
StatusOr<Dim> CountFractionalSteps(const Import& node) {
  using enum dim::Function;
  Shape x;
  for (Node* input : node.inputs) {
    ASSIGN_OR_RETURN(input,
                     input->narrow() ? node.Add(op::kCast, {input}, {}, DType::kF32) : input);
    const std::optional<Shape> bits = node.state.extents.Floats(*input);
    if (!bits) return InvalidArgumentError("its inputs must follow from constants and shapes");
    x.push_back(bits->front());
  }
  float per_one = 0x1p38f;  // For any step from 2^-15 on.
  if (const std::optional<int64_t> bits = x[2].constant()) {
    const float step = dim::FloatOf(*bits);
    if (!(std::abs(step) >= 0x1p-64f && std::abs(step) < 0x1p62f))
      return InvalidArgumentError("its step is ", step);
    for (per_one = step < 0 ? -1 : 1; step * per_one != std::floor(step * per_one);) per_one *= 2;
  }
  const auto units = [&](const Dim& bits) {  // Rounded up.
    return InFloats(kF32Floor, {InFloats(kF32Mul, {bits, dim::BitsOf(-per_one)})}) * -1;
  };
  return CountSteps(node, units(InFloats(kF32Sub, {x[1], x[0]})), units(x[2]));
}

// A short one is listed, so that shape arithmetic may go on with it.
StatusOr<Node*> Progression(const Import& node, const Dim& start, const Dim& step, const Dim& count,
                            DType type) {
  constexpr int64_t kLongestConstant = 4096;
  const int64_t length = count.constant().value_or(kMaxExtent);
  if (length > (IsConstant({start, step}) ? kLongestConstant : int64_t{kMaxListedExtents})) {
    return node.Add(op::kExtents, {},
                    {{attr::kValues, {start}}, {attr::kShape, {count}}, {attr::kSteps, {step}}},
                    type);
  }
  Shape values;
  for (int64_t i = 0; i < length; ++i) values.push_back(start + step * i);
  return node.state.extents.Make(values, {count}, type);
}

StatusOr<Node*> Range(Import& node) {
  node.Int("stash_type", 1);
  Shape x;
  for (const size_t i : {0, 1, 2}) {
    if (Product(node.shape(i)) != 1) return InvalidArgumentError("input ", i, " is not a scalar");
    const StatusOr<Shape> value = node.Extents(i);
    if (value.ok()) x.push_back(value->front());
    if (!IsFloat(node.inputs[i]->type.dtype)) RETURN_IF_ERROR(value.status());
  }
  if (x.size() == 3) {
    ASSIGN_OR_RETURN(const Dim count, CountSteps(node, x[1] - x[0], x[2]));
    return Progression(node, x[0], x[2], count, node.dtype());
  }
  ASSIGN_OR_RETURN(const Dim count, CountFractionalSteps(node));
  ASSIGN_OR_RETURN(Node * start, node.Reshape(node.inputs[0], {}));
  ASSIGN_OR_RETURN(Node * step, node.Reshape(node.inputs[2], {}));
  ASSIGN_OR_RETURN(Node * values, Progression(node, 0, 1, count, DType::kF32));
  ASSIGN_OR_RETURN(values, node.Add(op::kMul, {values, step}));
  return node.Add(op::kAdd, {values, start}, {}, node.dtype());
}

// It keeps the elements whose column less their row is at least, or at most, `k`.
StatusOr<Node*> Trilu(Import& node) {
  if (node.rank() < 2) return InvalidArgumentError("it needs matrices, not ", node.inputs[0]->type);
  const Shape sides(node.shape().end() - 2, node.shape().end());
  ASSIGN_OR_RETURN(
      Node * diagonal,
      node.Add(op::kExtents, {},
               {{attr::kValues, {0}}, {attr::kShape, sides}, {attr::kSteps, {-1, 1}}}));
  ASSIGN_OR_RETURN(Node * k, node.Optional(1) ? node.Reshape(node.inputs[1], {})
                                              : node.state.extents.Make({0}, {}));
  const bool upper = node.Int("upper", 1) != 0;
  ASSIGN_OR_RETURN(Node * kept,
                   node.Add(op::kLessEqual, {upper ? k : diagonal, upper ? diagonal : k}));
  ASSIGN_OR_RETURN(Node * zero, node.state.extents.Make({0}, {}, node.dtype()));
  return node.Add(op::kWhere, {kept, node.inputs[0], zero});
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
                                node.inputs[0]->type, "; name them, as in `squeeze(1)`");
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

// Both split the map into six axes, reorder those, and join them again.
StatusOr<Node*> MoveBlocks(Import& node, bool to_space) {
  const int64_t side = node.Int("blocksize", 0);
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"DCR", "CRD"}));
  if (node.rank() != 4 || side < 1 || side > kMaxExtent / side)
    return InvalidArgumentError("it cannot move blocks of ", side, " in ", node.inputs[0]->type);
  const Shape& from = node.shape();
  const Dim &n = from[0], c = to_space ? from[1] / (side * side) : from[1];
  const Dim h = to_space ? from[2] : from[2] / side, w = to_space ? from[3] : from[3] / side;
  const Shape in_space = {n, c, h, side, w, side};
  const Ints order = mode == "DCR" ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4};
  const Shape in_depth = ListOf(order, [&](int64_t axis) { return in_space[axis]; });
  Ints back(order.size());
  for (int axis = 0; axis < std::ssize(order); ++axis) back[order[axis]] = axis;
  ASSIGN_OR_RETURN(Node * x, Annotate(node.Reshape(node.inputs[0], to_space ? in_depth : in_space),
                                      "it needs whole blocks"));
  ASSIGN_OR_RETURN(x, node.Transpose(x, to_space ? back : order));
  return node.Reshape(x,
                      to_space ? Shape{n, c, h * side, w * side} : Shape{n, c * side * side, h, w});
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
      {"DepthToSpace",
       {1, 1, [](Import& node) { return MoveBlocks(node, true); }, "reshape, transpose"}},
      {"Dropout", {1, 3, Dropout, "", "Not in training mode, and without the mask"}},
      {"Expand", {2, 2, Expand, "expand", sizes}},
      {"Flatten", {1, 1, Flatten, "reshape"}},
      {"Identity", {1, 1, [](Import& node) { return node.inputs[0]; }, ""}},
      {"OneHot",
       {3, 3, OneHot, "",
        "Only in shape arithmetic, for a short list of sizes, along the last axis"}},
      {"Range", {3, 3, Range, "extents", "Its inputs must follow from constants and shapes"}},
      {"Reshape", {2, 2, Reshape, "reshape", sizes}},
      {"Shape", {1, 1, ShapeOf, ""}},
      {"Size",
       {1, 1, [](Import& node) { return node.state.extents.Make({Product(node.shape())}, {}); },
        ""}},
      {"SpaceToDepth",
       {1, 1, [](Import& node) { return MoveBlocks(node, false); }, "reshape, transpose"}},
      {"Squeeze", {1, 2, Squeeze, "reshape", "It must name its axes if the shape is symbolic"}},
      {"Tile", {2, 2, Tile, "expand, reshape", sizes}},
      {"Transpose", {1, 1, Transpose, "transpose"}},
      {"Trilu", {1, 2, Trilu, "extents, where"}},
      {"Unsqueeze", {1, 2, Unsqueeze, "reshape"}},
  };
}

}  // namespace detfuse
