#include "ops/indexing.h"

#include "ir/verifier.h"
#include "ops/device/formula.cuh"
#include "ops/selection.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

std::span<Node* const> IndicesOf(const Node& node) {
  return std::span(node.operands).subspan(FirstIndices(node));
}

// What has the same elements, in some order.
const Node& BehindViews(const Node& node) {
  return node.is(op::kReshape, op::kTranspose, op::kExpand) ? BehindViews(node.data()) : node;
}

// The length of axis that holds all these indices, if that is known before a run.
std::optional<Dim> ReachOf(const Node& indices) {
  const Node& source = BehindViews(indices);
  if (source.is(op::kTopK)) return source.data().type.shape[source.get(attr::kAxis)];
  if (source.is(op::kNonZero) && source.data().type.rank() == 1) return source.data().type.shape[0];
  if (!source.is(OpKind::kConstant)) return std::nullopt;
  const StatusOr<Ints> values = ToVector<int64_t>(source.value);
  int64_t reach = 0;
  for (const int64_t index : values.value_or(Ints()))
    reach = std::max(reach, SaturatingAdd(index < 0 ? ~index : index, 1));
  return values.ok() ? std::optional(reach) : std::nullopt;
}

void RequireConstantsInRange(const Node& node, const Shape& visited, Decision& valid) {
  int64_t axis = node.get(attr::kAxis);
  for (const Node* indices : IndicesOf(node)) {
    if (const auto reach =
            BehindViews(*indices).is(OpKind::kConstant) ? ReachOf(*indices) : std::nullopt) {
      valid.Require({Cat("for its indices to be in range, axis ", axis),
                     node.data().type.shape[axis], kAtLeast, *reach * Min(Product(visited), 1)});
    }
    ++axis;
  }
}

Status CheckIndices(const Node& node) {
  const Type& x = node.data().type;
  RETURN_IF_ERROR(CheckAxis(x, node.get(attr::kAxis)));
  RETURN_IF_ERROR(CheckAxis(x, node.get(attr::kAxis) + CountIndexed(node) - 1));
  for (const Node* indices : IndicesOf(node)) {
    const Type& type = indices->type;
    if (IsFloat(type.dtype) || type.dtype == DType::kBool || type.rank() != x.rank())
      return InvalidArgumentError("the indices must be integers of rank ", x.rank(), ", not ",
                                  type);
  }
  return {};
}

StatusOr<Shape> GatherShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckIndices(node));
  std::vector<Shape> shapes = ListOf(node.operands, [](const Node* it) { return it->type.shape; });
  std::fill_n(shapes[0].begin() + node.get(attr::kAxis), CountIndexed(node), 1);
  Shape shape = BroadcastShapes(shapes, valid);
  RETURN_IF_ERROR(CheckShapeLimits(shape, valid));  // Before its product is expanded.
  RequireConstantsInRange(node, shape, valid);
  return shape;
}

StatusOr<Shape> ScatterShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckIndices(node));
  const Type &x = node.data().type, &updates = node.operands[1]->type;
  if (updates.rank() != x.rank() || IsFloat(updates.dtype) != IsFloat(x.dtype))
    return InvalidArgumentError("it cannot write ", updates, " into ", x);
  if (!IsFloat(x.dtype) && (updates.dtype != x.dtype || node.type.dtype != x.dtype))
    return InvalidArgumentError("its updates and its result must be ", x.dtype);
  for (const Node* indices : IndicesOf(node))
    RequireEach(indices->type.shape, "the indices", kBroadcastsTo, updates.shape, valid);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (IsIndexed(node, axis)) continue;
    valid.Require(
        {Cat("axis ", axis, " of the updates"), updates.shape[axis], kAtMost, x.shape[axis]});
  }
  RequireConstantsInRange(node, updates.shape, valid);
  return x.shape;
}

StatusOr<Shape> CumSumShape(const Node& node, Decision&) {
  const Type& x = node.data().type;
  RETURN_IF_ERROR(CheckAxis(x, node.get(attr::kAxis)));
  return x.shape;
}

// Calls `visit(position, place)` for each position of `shape` whose indices name a place in `x`.
void ForEachPlace(Evaluation& e, const Ints& shape, const auto& visit) {
  const int64_t first = e.node.get(attr::kAxis);
  const auto indices = ListOf(std::span(e.operands).subspan(FirstIndices(e.node)),
                              [&](const Tensor& tensor) { return Broadcast(tensor, shape); });
  Ints place;
  ForEachIndex(shape, [&](const Ints& position) {
    place = position;
    bool inside = true;
    for (size_t k = 0; k < indices.size(); ++k) {
      const int64_t index = indices[k].template at<int64_t>(position);
      const int64_t extent = e.operands[0].shape[first + k];
      inside &= index >= -extent && index < extent;
      place[first + k] = index < 0 ? index + extent : index;
    }
    if (inside) visit(position, place);
    e.bad_indices += !inside;
  });
}

template <class T>
void GatherAs(Evaluation& e) {
  const Tensor x =
      Broadcast(e.operands[0], GatheredShape(e.node, e.result.shape, e.operands[0].shape));
  ForEachPlace(e, e.result.shape, [&](const Ints& position, const Ints& place) {
    e.result.at<T>(position) = x.at<T>(place);
  });
}

template <class T>
void ScatterAs(Evaluation& e) {
  const std::optional<FormulaKind> step = StepOf(e.node.get(attr::kScatterMode));
  CopyElements(e.operands[0], e.result);
  ForEachPlace(e, e.operands[1].shape, [&](const Ints& position, const Ints& place) {
    const T pair[3] = {e.result.at<T>(place), e.operands[1].at<T>(position)};
    e.result.at<T>(place) = step ? formula::Apply(*step, pair) : pair[1];
  });
}

template <class T>
void CumSumAs(Evaluation& e) {
  const int64_t axis = e.node.get(attr::kAxis);
  const bool exclusive = e.node.get(attr::kExclusive), reverse = e.node.get(attr::kReverse);
  Ints lines = e.result.shape;
  const int64_t length = std::exchange(lines[axis], 1);
  ForEachIndex(lines, [&](Ints index) {
    std::conditional_t<std::is_integral_v<T>, uint64_t, double> sum = 0;
    for (int64_t i = 0; i < length; ++i) {
      index[axis] = reverse ? length - 1 - i : i;
      const auto before = std::exchange(sum, sum + e.operands[0].at<T>(index));
      e.result.at<T>(index) = static_cast<T>(exclusive ? before : sum);
    }
  });
}

template <auto kOnFloats, auto kOnIntegers>
void EvaluateEither(Evaluation& e) {
  IsFloat(e.result.dtype) ? kOnFloats(e) : kOnIntegers(e);
}

// It folds nothing, so that a host's operator reads only its own operands.
StatusOr<Node*> Shaped(Builder& builder, Node* x, Shape shape) {
  if (x->type.shape == shape) return x;
  return builder.Add(Op(op::kReshape), {x}, {{attr::kShape, std::move(shape)}});
}

// `shape` with these extents in place of its axes from `first` to `end`.
Shape Replaced(Shape shape, int64_t first, int64_t end, const Shape& extents) {
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), extents.begin(),
               extents.end());
  return shape;
}

// NumPy's indexing in operands of one rank. They only gain axes of extent 1, so none is copied.
struct Aligned {
  std::vector<Node*> operands;  // `x`, and then the indices.
  Shape picked, padded;         // Of `x[:, i, j]`, and the same at the operands' rank.
};

StatusOr<Aligned> Align(Builder& builder, Node* x, const std::vector<Node*>& indices, int64_t axis,
                        int64_t batch) {
  const Shape& whole = x->type.shape;
  const int64_t end = axis + std::ssize(indices);
  if (indices.empty() || batch < 0 || batch > axis || end > x->type.rank())
    return InvalidArgumentError(x->type, " cannot take ", indices.size(), " indices at axis ",
                                axis);
  std::vector<Shape> shapes;
  for (const Node* each : indices) {
    if (each->type.rank() < batch)
      return InvalidArgumentError("its indices, ", each->type, ", lack the axes of the batch");
    shapes.push_back(Replaced(each->type.shape, 0, batch, {}));
  }
  Decision checked_by_the_op = Decision::Yes();
  Shape common = BroadcastShapes(shapes, checked_by_the_op);
  const size_t rank = common.size(), room = std::max(rank, indices.size());
  Aligned aligned{.picked = Replaced(whole, axis, end, common)};
  common.resize(room, 1);
  aligned.padded = Replaced(whole, axis, end, common);
  ASSIGN_OR_RETURN(aligned.operands.emplace_back(),
                   Shaped(builder, x, Replaced(whole, end, end, Shape(room - indices.size(), 1))));
  for (size_t k = 0; k < indices.size(); ++k) {
    Shape shape(aligned.padded.size(), 1);
    std::copy_n(indices[k]->type.shape.begin(), batch, shape.begin());
    std::ranges::copy_backward(shapes[k], shape.begin() + axis + rank);
    ASSIGN_OR_RETURN(aligned.operands.emplace_back(), Shaped(builder, indices[k], shape));
  }
  return aligned;
}

}  // namespace

StatusOr<Node*> Index(Builder& builder, Node* x, const std::vector<Node*>& indices, int64_t axis,
                      int64_t batch) {
  ASSIGN_OR_RETURN(const Aligned aligned, Align(builder, x, indices, axis, batch));
  ASSIGN_OR_RETURN(Node * taken,
                   builder.Add(Op(op::kGather), aligned.operands, {{attr::kAxis, axis}}));
  return Shaped(builder, taken, aligned.picked);
}

StatusOr<Node*> IndexPut(Builder& builder, Node* x, const std::vector<Node*>& indices, int64_t axis,
                         Node* updates, ScatterMode mode) {
  ASSIGN_OR_RETURN(Aligned aligned, Align(builder, x, indices, axis, 0));
  ASSIGN_OR_RETURN(updates, Shaped(builder, updates, aligned.padded));
  // The scatter takes an index of 0 for each axis that `x` has gained.
  const size_t rank = aligned.padded.size();
  for (size_t gained = x->type.rank(); gained < rank; ++gained)
    aligned.operands.push_back(builder.Constant(Tensor::Integers({0}, Ints(rank, 1))));
  aligned.operands.insert(aligned.operands.begin() + 1, updates);
  ASSIGN_OR_RETURN(Node * result, builder.Add(Op(op::kScatter), aligned.operands,
                                              {{attr::kAxis, axis}, {attr::kScatterMode, mode}}));
  return Shaped(builder, result, x->type.shape);
}

std::vector<OpDef> IndexOps() {
  // Their operands may have any layout and keep their precision.
  constexpr auto kNoMaps = [](const Node&) { return 0; };
  return {
      OpDef(op::kGather, OpKind::kSampler, "x, indices, ...",
            "The elements of `x` at `indices` along `axis`. Each further index operand indexes the "
            "next axis. All operands have the same rank, and their other axes broadcast. A "
            "negative index counts from the end, and an index out of range fails the run",
            {{attr::kAxis, 0}}, GatherShape, EvaluateEither<GatherAs<float>, GatherAs<int64_t>>,
            kIndexes),
      {.name = op::kScatter,
       .kind = OpKind::kAnchor,
       .operands = "x, updates, indices, ...",
       .summary =
           "A copy of `x` with `updates` written to the elements that `gather` would read with the "
           "same indices. `mode` says how an update combines with the old value. The indices "
           "broadcast to the shape of the updates, which are applied in row-major order",
       .attributes = {{attr::kAxis, 0}, {attr::kScatterMode, ScatterMode::kReplace}},
       .shape = ScatterShape,
       .evaluate = EvaluateEither<ScatterAs<float>, ScatterAs<int64_t>>,
       .traits = kIndexes,
       .count_maps = kNoMaps},
      {.name = op::kCumSum,
       .kind = OpKind::kAnchor,
       .operands = "x",
       .summary =
           "Running sums along `axis`, from its end if they are in `reverse`. An `exclusive` "
           "sum leaves out its own element",
       .attributes = {{attr::kAxis, 0}, {attr::kExclusive, false}, {attr::kReverse, false}},
       .shape = CumSumShape,
       .evaluate = EvaluateEither<CumSumAs<float>, CumSumAs<int64_t>>,
       .count_maps = kNoMaps},
      GridSampleOp()};
}

bool MayMeetBadIndex(const Node& node) {
  if (!node.has(kIndexes)) return false;
  auto extent = node.data().type.shape.begin() + node.get(attr::kAxis);
  return !std::ranges::all_of(IndicesOf(node), [&](const Node* indices) {
    const std::optional<Dim> reach = ReachOf(*indices);
    const Dim& length = *extent++;
    return reach && (*reach == length || BehindViews(*indices).is(OpKind::kConstant));
  });
}

}  // namespace detfuse
