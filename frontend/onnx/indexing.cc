// Operators that take parts of a tensor, or pad it.
#include "ops/indexing.h"

#include <algorithm>
#include <numeric>

#include "frontend/onnx/node.h"
#include "ops/samplers.h"

namespace detfuse {
namespace {

Dim FromEitherEnd(const Import& node, const Dim& index, const Dim& extent) {
  if (index.constant().value_or(0) >= kMaxExtent) return extent;
  if (index.constant().value_or(0) < -kMaxExtent) return -1;
  return index + extent * node.state.extents.Less(index, 0);
}

// As Python slices one axis.
StatusOr<Node*> SliceAxis(const Import& node, Node* x, int axis, Dim start, Dim end, int64_t step) {
  const ExtentFolder& known = node.state.extents;
  const Dim& extent = x->type.shape[axis];
  start = known.Greatest(FromEitherEnd(node, start, extent), 0);
  end = FromEitherEnd(node, end, extent);
  if (step < 0) start = known.Least(start, extent - 1);
  const Dim span = step > 0 ? known.Least(end, extent) - start : start - known.Greatest(end, -1);
  return node.Slice(x, axis, start, CeilDiv(known.Greatest(span, 0), std::abs(step)), step);
}

// The same, for bounds that only the run tells. A mask picks the indices between them.
StatusOr<Node*> SliceAtRunTime(const Import& node, Node* x, int axis, Node* start, Node* end,
                               int64_t step) {
  using Value = StatusOr<Node*>;
  const auto apply = [&](OpId op, const std::vector<Value>& operands) -> Value {
    ASSIGN_OR_RETURN(const std::vector<Node*> nodes,
                     TryListOf(operands, [](Value it) { return it; }));
    return node.Add(op, nodes);
  };
  const auto number = [&](const Dim& value) { return node.state.extents.Make({value}, {}); };
  const Dim extent = x->type.shape[axis];
  // Where a bound lies in the direction of the step.
  const auto position = [&](Node* stated, int64_t least) {
    const Value bound = node.Add(op::kCast, {stated}, {}, DType::kI64);
    const Value at = apply(op::kWhere, {apply(op::kLess, {bound, number(0)}),
                                        apply(op::kAdd, {bound, number(extent)}), bound});
    const Value near = apply(op::kMax, {at, number(least)});
    return step > 0 ? near
                    : apply(op::kMax, {apply(op::kSub, {number(extent - 1), near}), number(0)});
  };
  const Value first = position(start, 0), last = position(end, -1);
  const Value index = node.Add(
      op::kExtents, {}, {{attr::kValues, {Dim()}}, {attr::kShape, {extent}}, {attr::kSteps, {1}}});
  const Value phase = apply(op::kMod, {apply(op::kSub, {index, first}), number(std::abs(step))});
  const Value within =
      apply(op::kMin, {apply(op::kLessEqual, {first, index}), apply(op::kLess, {index, last})});
  ASSIGN_OR_RETURN(Node * mask, apply(op::kMin, {within, apply(op::kEqual, {phase, number(0)})}));
  ASSIGN_OR_RETURN(Node * picked, node.state.selections.NonZero(mask));
  const Dim count = picked->type.shape[0];
  if (step > 0 && KnownElements(*start) == Shape{0}) return node.Slice(x, axis, 0, count, step);
  ASSIGN_OR_RETURN(x, step > 0 ? x : node.Slice(x, axis, extent - 1, extent, -1));
  ASSIGN_OR_RETURN(picked, node.Reshape(picked, {count}));
  return Take(node.state.builder, x, picked, axis);
}

// A Slice's starts or ends, each as a vector of one element.
StatusOr<std::vector<Node*>> BoundsOf(Import& node, const std::string& name, size_t i) {
  Node* all = node.Optional(i);
  if (node.opset < 10) {  // They are attributes.
    if (all) return InvalidArgumentError("before opset 10 it takes one input");
    const Ints listed = node.List(name, {});
    all = node.state.builder.Constant(Tensor::Integers(listed, {std::ssize(listed)}));
  }
  const int64_t count = all ? Product(all->type.shape).constant().value_or(-1) : -1;
  if (count < 0 || count > node.rank() || IsFloat(all->type.dtype))
    return InvalidArgumentError("its ", name, " must be a list of at most ", node.rank(),
                                " integers");
  if (const std::optional<Shape> known = KnownElements(*all))
    return TryListOf(*known, [&](const Dim& it) { return node.state.extents.Make({it}, {1}); });
  ASSIGN_OR_RETURN(all, node.Reshape(all, {count}));
  return TryListOf(AllAxes(count), [&](int64_t k) { return node.Slice(all, 0, k, 1); });
}

StatusOr<Node*> Slice(Import& node) {
  ASSIGN_OR_RETURN(const std::vector<Node*> starts, BoundsOf(node, "starts", 1));
  ASSIGN_OR_RETURN(const std::vector<Node*> ends, BoundsOf(node, "ends", 2));
  const Ints first_axes = AllAxes(starts.size());
  ASSIGN_OR_RETURN(Ints axes, node.Optional(3)  ? node.Integers(3)
                              : node.opset < 10 ? node.List("axes", first_axes)
                                                : first_axes);
  ASSIGN_OR_RETURN(axes, NormalAxes(axes, node.rank()));
  ASSIGN_OR_RETURN(const Ints steps, node.Optional(4) ? node.Integers(4) : Ints(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    return InvalidArgumentError("its starts, ends, axes and steps differ in number");
  }
  if (Contains(steps, 0)) return InvalidArgumentError("a step is 0");
  Node* x = node.inputs[0];
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t step = std::clamp(steps[i], -kMaxExtent, kMaxExtent);
    const auto start = KnownElements(*starts[i]), end = KnownElements(*ends[i]);
    ASSIGN_OR_RETURN(x, start && end
                            ? SliceAxis(node, x, axes[i], start->front(), end->front(), step)
                            : SliceAtRunTime(node, x, axes[i], starts[i], ends[i], step));
  }
  return x;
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
  return {
      {"Pad",
       {1, 4, Pad, "pad",
        "The value must be constant, and the pads follow from constants and shapes"}},
      {"Slice",
       {1, 5, Slice, "slice",
        "Becomes `nonzero` and `gather` if a start or an end depends on data. The axes and steps "
        "must be constant"}},
      {"Split", {1, 2, Split, "slice"}},
  };
}

}  // namespace detfuse
