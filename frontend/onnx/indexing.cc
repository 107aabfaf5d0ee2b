// Operators that take parts of a tensor, pad it, or put rows back.
#include <algorithm>
#include <numeric>

#include "frontend/onnx/cut.h"
#include "frontend/onnx/node.h"

namespace detfuse {
namespace {

Dim FromEitherEnd(const Import& node, const Dim& index, const Dim& extent) {
  if (index.constant().value_or(0) >= kMaxExtent) return extent;
  if (index.constant().value_or(0) < -kMaxExtent) return -1;
  return index + extent * node.state.extents.Less(index, 0);
}

// As Python slices one axis.
StatusOr<Node*> SliceAxis(const Import& node, Node* x, int axis, Dim start, Dim end, int64_t step) {
  if (step == 0) return InvalidArgumentError("a step is 0");
  const ExtentFolder& known = node.state.extents;
  const Dim& extent = x->type.shape[axis];
  step = std::clamp(step, -kMaxExtent, kMaxExtent);
  start = known.Greatest(FromEitherEnd(node, start, extent), 0);
  end = FromEitherEnd(node, end, extent);
  if (step < 0) start = known.Least(start, extent - 1);
  const Dim span = step > 0 ? known.Least(end, extent) - start : start - known.Greatest(end, -1);
  return node.Slice(x, axis, start, CeilDiv(known.Greatest(span, 0), std::abs(step)), step);
}

StatusOr<Node*> Slice(Import& node) {
  ASSIGN_OR_RETURN(const Shape starts, node.Extents(1));
  ASSIGN_OR_RETURN(const Shape ends, node.Extents(2));
  ASSIGN_OR_RETURN(Ints axes, node.Optional(3) ? node.Integers(3) : AllAxes(starts.size()));
  ASSIGN_OR_RETURN(axes, NormalAxes(axes, node.rank()));
  ASSIGN_OR_RETURN(const Ints steps, node.Optional(4) ? node.Integers(4) : Ints(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    return InvalidArgumentError("its starts, ends, axes and steps differ in number");
  }
  Node* result = node.inputs[0];
  for (size_t i = 0; i < axes.size(); ++i) {
    ASSIGN_OR_RETURN(result, SliceAxis(node, result, axes[i], starts[i], ends[i], steps[i]));
  }
  return result;
}

StatusOr<Node*> Split(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  ASSIGN_OR_RETURN(Shape sizes,
                   node.Optional(1) ? node.Extents(1) : ToShape(node.List("split", {})));
  const int64_t count = node.proto.output.size();
  Shape shape = node.shape();
  if (sizes.empty()) {
    const Dim each = CeilDiv(shape[axis], count);
    sizes.assign(count, each);
    sizes.back() = shape[axis] - each * (count - 1);
  }
  if (node.Int("num_outputs", count) != count || std::ssize(sizes) != count)
    return InvalidArgumentError("it does not have ", count, " parts");
  shape[axis] = std::accumulate(sizes.begin(), sizes.end(), Dim());
  ASSIGN_OR_RETURN(Node * whole,
                   Annotate(node.Reshape(node.inputs[0], shape), "the parts must add up"));
  Dim start = 0;
  const auto next = [&](const Dim& size) {
    return node.Slice(whole, axis, std::exchange(start, start + size), size);
  };
  ASSIGN_OR_RETURN(const std::vector<Node*> parts, TryListOf(sizes, next));
  node.later_outputs.assign(parts.begin() + 1, parts.end());
  return parts[0];
}

Status RefuseIndices(const Import& node) {
  return InvalidArgumentError("its indices, ", Quoted(node.proto.input[1]),
                              ", are not supported: they must ",
                              node.proto.op_type == "Gather" ? "be known before the run, or " : "",
                              "be the rows that NonZero picks along axis 0");
}

// Each stretch of evenly spaced indices is one slice.
StatusOr<Node*> GatherKnown(const Import& node, int64_t axis, Shape indices) {
  constexpr size_t kMaxSlices = 64;
  const Dim& extent = node.shape()[axis];
  for (Dim& index : indices) index = index + extent * node.state.extents.Less(index, 0);
  if (indices.empty()) return node.Slice(node.inputs[0], axis, 0, 0);
  std::vector<Node*> slices;
  for (size_t first = 0, end = 1; first < indices.size(); first = end++) {
    const int64_t step =
        end < indices.size() ? (indices[end] - indices[first]).constant().value_or(0) : 0;
    while (step != 0 && end < indices.size() && indices[end] - indices[end - 1] == step) ++end;
    if (slices.size() == kMaxSlices)
      return InvalidArgumentError("its indices make more than ", kMaxSlices,
                                  " evenly spaced stretches");
    ASSIGN_OR_RETURN(slices.emplace_back(),
                     node.Slice(node.inputs[0], axis, indices[first], end - first, step));
  }
  return node.Add(op::kConcat, slices, {{attr::kAxis, axis}});
}

StatusOr<Node*> Gather(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  const std::optional<Shape> indices = KnownElements(*node.inputs[1]);
  if (!indices && (axis != 0 || !Selections::Picks(*node.inputs[1]))) return RefuseIndices(node);
  ASSIGN_OR_RETURN(Node * taken, indices
                                     ? GatherKnown(node, axis, *indices)
                                     : node.state.selections.TakeRows(
                                           node.inputs[0], node.inputs[1], Describe(node.proto)));
  Shape shape = node.shape();
  shape.insert(shape.erase(shape.begin() + axis), node.shape(1).begin(), node.shape(1).end());
  return node.Reshape(taken, shape);
}

StatusOr<Node*> GatherNd(Import& node) {
  if (node.Int("batch_dims", 0) != 0 || node.rank(1) != 2 || !Selections::Picks(*node.inputs[1]))
    return RefuseIndices(node);
  return node.state.selections.TakeRows(node.inputs[0], node.inputs[1], Describe(node.proto));
}

StatusOr<Node*> Scatter(Import& node, bool by_element) {
  RETURN_IF_ERROR(node.Word("reduction", {"none"}).status());
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  if (axis != 0 || !Selections::Picks(*node.inputs[1])) return RefuseIndices(node);
  return node.state.selections.PutRows(node.inputs[0], node.inputs[1], node.inputs[2], by_element);
}

StatusOr<Node*> NonZero(Import& node) {
  ASSIGN_OR_RETURN(Node * coordinates,
                   node.state.selections.NonZero(node.inputs[0], Describe(node.proto)));
  return node.Transpose(coordinates, {1, 0});
}

StatusOr<float> PadValue(Import& node) {
  if (node.Optional(2) == nullptr) return node.Float("value", 0);
  ASSIGN_OR_RETURN(const Numbers value, node.Floats(2));
  if (value.size() != 1) return InvalidArgumentError("its value is not a scalar");
  const bool exact = IsFloat(node.inputs[2]->type.dtype) ||
                     KnownElements(*node.inputs[2]) == Shape{CastElement<int64_t>(value[0])};
  return exact ? StatusOr<float>(value[0])
               : InvalidArgumentError("its value must be one that fp32 holds exactly");
}

StatusOr<Node*> Pad(Import& node) {
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", NamesIn(kPadModes)));
  ASSIGN_OR_RETURN(const Shape pads,
                   node.Optional(1) ? node.Extents(1) : ToShape(node.List("pads", {})));
  ASSIGN_OR_RETURN(const float value, PadValue(node));
  ASSIGN_OR_RETURN(Ints axes, node.Optional(3) ? node.Integers(3) : AllAxes(node.rank()));
  ASSIGN_OR_RETURN(axes, NormalAxes(axes, node.rank()));
  if (pads.size() != 2 * axes.size())
    return InvalidArgumentError("it needs ", 2 * axes.size(), " pads");
  // What is cut off goes first, so that it is not reflected.
  Node* x = node.inputs[0];
  Shape before(node.rank()), after(node.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = axes[i];
    const Dim &near = pads[i], &far = pads[axes.size() + i];
    const auto cut = [&](const Dim& amount) {
      return mode == "constant" && !amount.constant() ? 0
                                                      : node.state.extents.Greatest(amount * -1, 0);
    };
    ASSIGN_OR_RETURN(x, node.Slice(x, axis, cut(near), x->type.shape[axis] - cut(near) - cut(far)));
    before[axis] = near + cut(near);
    after[axis] = far + cut(far);
  }
  if (before == after && before == Shape(node.rank())) return x;
  return node.Add(op::kPad, {x},
                  {{attr::kBefore, before},
                   {attr::kAfter, after},
                   {attr::kPadMode, *FromName(kPadModes, mode)},
                   {attr::kValue, value}});
}

}  // namespace

OnnxRules IndexRules() {
  const std::string picked = "For [rows that a mask picks](onnx.md#the-pyramid-pooler)";
  const OnnxRule by_element{3, 3, [](Import& node) { return Scatter(node, true); }, "where",
                            picked};
  return {
      {"Gather",
       {2, 2, Gather, "slice, concat",
        "With indices that follow from constants and shapes, in up to 64 evenly spaced stretches. "
        "Or f" +
            picked.substr(1)}},
      {"GatherND", {2, 2, GatherNd, "", picked}},
      {"NonZero", {1, 1, NonZero, "", picked}},
      {"Pad",
       {1, 4, Pad, "pad",
        "The value must be constant, and the pads follow from constants and shapes"}},
      {"Scatter", by_element},
      {"ScatterElements", by_element},
      {"ScatterND", {3, 3, [](Import& node) { return Scatter(node, false); }, "where", picked}},
      {"Slice", {3, 5, Slice, "slice", "The bounds must follow from constants and shapes"}},
      {"Split", {1, 2, Split, "slice"}},
  };
}

}  // namespace detfuse
