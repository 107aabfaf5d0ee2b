// Operators that read or write where their indices say, and running sums.
#include "frontend/onnx/assignment.h"
#include "ops/indexing.h"
#include "ops/samplers.h"

namespace detfuse {
namespace {

// Each stretch of evenly spaced indices is one slice. Null if there are more than a few.
StatusOr<Node*> GatherKnown(const Import& node, int64_t axis, Shape indices) {
  constexpr size_t kFewSlices = 4;
  const size_t most = KnownElements(*node.inputs[0]) ? kMaxListedExtents : kFewSlices;
  const Dim& extent = node.shape()[axis];
  for (Dim& index : indices) index = index + extent * node.state.extents.Less(index, 0);
  if (indices.empty()) return node.Slice(node.inputs[0], axis, 0, 0);
  std::vector<Node*> slices;
  for (size_t first = 0, end = 1; first < indices.size(); first = end++) {
    const int64_t step =
        end < indices.size() ? (indices[end] - indices[first]).constant().value_or(0) : 0;
    while (step != 0 && end < indices.size() && indices[end] - indices[end - 1] == step) ++end;
    if (slices.size() == most) return nullptr;
    ASSIGN_OR_RETURN(slices.emplace_back(),
                     node.Slice(node.inputs[0], axis, indices[first], end - first, step));
  }
  return node.Add(op::kConcat, slices, {{attr::kAxis, axis}});
}

StatusOr<Node*> Gather(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  const std::optional<Shape> indices = KnownElements(*node.inputs[1]);
  ASSIGN_OR_RETURN(Node * slices, indices ? GatherKnown(node, axis, *indices) : nullptr);
  if (!slices) return Take(node.state.builder, node.inputs[0], node.inputs[1], axis);
  Shape shape = node.shape();
  shape.insert(shape.erase(shape.begin() + axis), node.shape(1).begin(), node.shape(1).end());
  return node.Reshape(slices, shape);
}

// The indices may be shorter than the data along the other axes.
StatusOr<Node*> GatherElements(Import& node) {
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  Node* x = node.inputs[0];
  for (int i = 0; i < std::min(node.rank(), node.rank(1)); ++i) {
    ASSIGN_OR_RETURN(x, i == axis ? x : node.Slice(x, i, 0, node.shape(1)[i]));
  }
  return node.Add(op::kGather, {x, node.inputs[1]}, {{attr::kAxis, axis}});
}

// Those of GatherND or ScatterND, which index the data from axis `first` on.
StatusOr<std::vector<Node*>> Coordinates(const Import& node, int64_t first) {
  const int last = node.rank(1) - 1;
  const int64_t depth = last < 0 ? 0 : node.shape(1)[last].constant().value_or(0);
  if (first < 0 || first > last || depth < 1 || depth > node.rank() - first) {
    return InvalidArgumentError("its indices, ", node.inputs[1]->type,
                                ", must end in a fixed number of coordinates of ",
                                node.inputs[0]->type, " from axis ", first, " on");
  }
  return TryListOf(AllAxes(depth), [&](int64_t k) -> StatusOr<Node*> {
    ASSIGN_OR_RETURN(Node * column, node.Slice(node.inputs[1], last, k, 1));
    return node.Reshape(column, Reduced(node.shape(1), {last}, false));
  });
}

StatusOr<Node*> GatherNd(Import& node) {
  const int64_t batch = node.Int("batch_dims", 0);
  ASSIGN_OR_RETURN(const std::vector<Node*> coordinates, Coordinates(node, batch));
  return Index(node.state.builder, node.inputs[0], coordinates, batch, batch);
}

StatusOr<ScatterMode> ModeOfScatter(Import& node) {
  if (node.inputs[2]->type.dtype != node.dtype())
    return InvalidArgumentError("it cannot write ", node.inputs[2]->type, " into ",
                                node.inputs[0]->type);
  ASSIGN_OR_RETURN(const std::string word,
                   node.Word("reduction", {"none", "add", "mul", "min", "max"}));
  return FromName(kScatterModes, word).value_or(ScatterMode::kReplace);
}

StatusOr<Node*> ScatterElements(Import& node) {
  ASSIGN_OR_RETURN(const ScatterMode mode, ModeOfScatter(node));
  ASSIGN_OR_RETURN(const int64_t axis, node.Axis(0));
  Node *x = node.inputs[0], *indices = node.inputs[1], *updates = node.inputs[2];
  if (axis == 0 && mode == ScatterMode::kReplace) {
    if (Node* rows = node.state.selections.PutRows(x, indices, updates, true)) return rows;
  }
  if (updates->type.shape != indices->type.shape) {  // A call must show that they agree.
    ASSIGN_OR_RETURN(updates, node.Reshape(updates, indices->type.shape));
  }
  return node.Add(op::kScatter, {x, updates, indices},
                  {{attr::kAxis, axis}, {attr::kScatterMode, mode}});
}

StatusOr<Node*> ScatterNd(Import& node) {
  ASSIGN_OR_RETURN(const ScatterMode mode, ModeOfScatter(node));
  Node *x = node.inputs[0], *updates = node.inputs[2];
  const bool replaces = mode == ScatterMode::kReplace;
  if (Node* rows =
          replaces ? node.state.selections.PutRows(x, node.inputs[1], updates, false) : nullptr)
    return rows;
  ASSIGN_OR_RETURN(const std::vector<Node*> coordinates, Coordinates(node, 0));
  ASSIGN_OR_RETURN(Node * assigned, replaces ? AssignSlice(node) : nullptr);
  return assigned ? assigned : IndexPut(node.state.builder, x, coordinates, 0, updates, mode);
}

// Null unless they are known. Early opsets spell `arange` as the coordinates of a vector of ones.
StatusOr<Node*> KnownNonZero(const Import& node, const Node& mask) {
  const Shape& shape = mask.type.shape;
  const std::optional<Shape> fill =
      mask.is(op::kExpand) ? KnownElements(mask.data()) : std::nullopt;
  if (shape.size() == 1 && fill == Shape{1}) {
    return node.Add(
        op::kExtents, {},
        {{attr::kValues, {Dim()}}, {attr::kShape, {shape[0], 1}}, {attr::kSteps, {1, 0}}});
  }
  const std::optional<Shape> values = KnownElements(mask);
  if (!values || !IsConstant(*values)) return nullptr;
  Ints rows;
  auto value = values->begin();
  ForEachIndex(Evaluate(shape, {}), [&](const Ints& index) {
    if (*value++ != 0) rows.insert(rows.end(), index.begin(), index.end());
  });
  const int64_t rank = mask.type.rank();
  return node.state.builder.Constant(Tensor::Integers(rows, {std::ssize(rows) / rank, rank}));
}

// A row of coordinates for each element that is not 0. A scalar is taken as a vector.
StatusOr<Node*> FindNonZero(const Import& node, Node* mask) {
  ASSIGN_OR_RETURN(mask, mask->type.rank() == 0 ? node.Reshape(mask, {1}) : mask);
  ASSIGN_OR_RETURN(Node * known, KnownNonZero(node, *mask));
  return known ? known : node.state.selections.NonZero(mask);
}

StatusOr<Node*> NonZero(Import& node) {
  ASSIGN_OR_RETURN(Node * coordinates, FindNonZero(node, node.inputs[0]));
  return node.Transpose(coordinates, {1, 0});
}

// What the condition has past the end of the axis is ignored.
StatusOr<Node*> Compress(Import& node) {
  Node* x = node.inputs[0];
  const Import::Proto* stated = node.Read("axis", Import::Proto::INT);
  ASSIGN_OR_RETURN(x, stated ? x : node.Reshape(x, {Product(node.shape())}));
  ASSIGN_OR_RETURN(const int64_t axis, NormalAxis(stated ? stated->i : 0, x->type.rank()));
  if (node.rank(1) != 1)
    return InvalidArgumentError("its condition must be a vector, not ", node.inputs[1]->type);
  ASSIGN_OR_RETURN(Node * mask,
                   node.Slice(node.inputs[1], 0, 0,
                              node.state.extents.Least(node.shape(1)[0], x->type.shape[axis])));
  ASSIGN_OR_RETURN(Node * indices, FindNonZero(node, mask));
  ASSIGN_OR_RETURN(indices, node.Reshape(indices, {indices->type.shape[0]}));
  return Take(node.state.builder, x, indices, axis);
}

StatusOr<Node*> GridSample(Import& node) {
  ASSIGN_OR_RETURN(const std::string mode,
                   node.Word("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"}));
  ASSIGN_OR_RETURN(const std::string padding, node.Word("padding_mode", NamesIn(kGridPaddings)));
  return node.Add(
      op::kGridSample, node.inputs,
      {{attr::kGridMode, *FromName(kGridModes, mode.substr(mode.starts_with("bi") ? 2 : 0))},
       {attr::kGridPadding, *FromName(kGridPaddings, padding)},
       {attr::kAligned, node.Int("align_corners", 0) != 0}});
}

StatusOr<Node*> CumSum(Import& node) {
  ASSIGN_OR_RETURN(const Ints stated, node.Integers(1));
  if (stated.size() != 1) return InvalidArgumentError("its axis is not a scalar");
  ASSIGN_OR_RETURN(const int64_t axis, NormalAxis(stated[0], node.rank()));
  const bool exclusive = node.Int("exclusive", 0) != 0, reverse = node.Int("reverse", 0) != 0;
  // Exporters find where the parts of a list start in this way.
  std::optional<Shape> sizes = KnownElements(*node.inputs[0]);
  if (sizes && node.rank() == 1 && node.dtype() == DType::kI64 &&
      sizes->size() <= kMaxListedExtents) {
    Dim sum = 0;
    for (size_t i = 0; i < sizes->size(); ++i) {
      Dim& size = (*sizes)[reverse ? sizes->size() - 1 - i : i];
      const Dim before = std::exchange(sum, sum + size);
      size = exclusive ? before : sum;
    }
    return node.state.extents.Make(*sizes, node.shape());
  }
  return node.Add(op::kCumSum, {node.inputs[0]},
                  {{attr::kAxis, axis}, {attr::kExclusive, exclusive}, {attr::kReverse, reverse}});
}

}  // namespace

OnnxRules SamplingRules() {
  const std::string picked =
      "Becomes `where` in [`out[mask] = f(x[mask])`](onnx.md#the-pyramid-pooler)";
  const OnnxRule by_element{3, 3, ScatterElements, "scatter", picked};
  return {
      {"Compress", {2, 2, Compress, "nonzero, gather"}},
      {"CumSum", {2, 2, CumSum, "cumsum", "The axis must be constant"}},
      {"Gather",
       {2, 2, Gather, "gather",
        "Becomes slices if the indices follow from constants and shapes, and form a few evenly "
        "spaced runs"}},
      {"GatherElements", {2, 2, GatherElements, "gather"}},
      {"GatherND", {2, 2, GatherNd, "gather"}},
      {"GridSample", {2, 2, GridSample, "grid_sample", "Of maps with 4 axes"}},
      {"NonZero", {1, 1, NonZero, "nonzero"}},
      {"Scatter", by_element},
      {"ScatterElements", by_element},
      {"ScatterND",
       {3, 3, ScatterNd, "scatter",
        picked + ". An assignment to a slice becomes slices and a concat"}},
  };
}

}  // namespace detfuse
