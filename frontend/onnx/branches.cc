#include "frontend/onnx/branches.h"

#include "ir/verifier.h"
#include "ops/indexing.h"
#include "ops/ops.h"
#include "ops/view_builder.h"

namespace detfuse {
namespace {

// What is known of the symbols while `condition` has this value: those must be 0 with which it
// could not have it, and so must the counts that they bound.
Intervals RangesWhile(const Graph& graph, const Dim& condition, int value) {
  Intervals zeros;
  for (const std::string& symbol : SymbolsOf({condition})) {
    const auto [least, most] = condition.Range({}, {{symbol, {1, INT64_MAX}}});
    if (value < least || value > most) zeros[symbol] = {0, 0};
  }
  return RangesOf(graph.Counts(), {}, zeros);
}

// Why a branch might fail with its symbols in these ranges. The limits on sizes hold everywhere.
Status CheckHarmless(const Branch& branch, const Intervals& ranges) {
  for (const Node* node : branch.nodes) {
    ASSIGN_OR_RETURN(const std::vector<Condition> conditions, Verify(*node));
    for (const Condition& condition : conditions) {
      const bool is_limit = condition.relation == Condition::Relation::kAtMost &&
                            condition.bound.constant().value_or(0) >= kMaxExtent;
      if (!is_limit && condition.Decide({}, ranges) != true)
        return InvalidArgumentError(*node, " needs that ", condition);
    }
  }
  return {};
}

bool AreAlikeAndEmpty(const Type& a, const Type& b, const Intervals& ranges) {
  const auto equal = [&](const Dim& x, const Dim& y) {
    return (x - y).Range({}, ranges) == Interval{0, 0};
  };
  return a.dtype == b.dtype && std::ranges::equal(a.shape, b.shape, equal) &&
         equal(Product(a.shape), 0);
}

// Results that differ along one axis are joined, after the one that is not taken is cut to nothing.
StatusOr<Node*> Choose(Builder& builder, Node* condition, Node* a, Node* b) {
  const Shape &first = a->type.shape, &second = b->type.shape;
  if (a->type.dtype == b->type.dtype && first == second) {
    ASSIGN_OR_RETURN(Node * scalar, Reshape(builder, condition, {}));
    return builder.Add(Op(op::kWhere), {scalar, a, b});
  }
  const std::optional<Shape> taken = KnownElements(*condition);
  const auto [x, y] = std::ranges::mismatch(first, second);
  if (!taken || a->type.dtype != b->type.dtype || first.size() != second.size() ||
      !std::equal(x + 1, first.end(), y + 1)) {
    return InvalidArgumentError("one branch gives ", a->type, " and the other ", b->type);
  }
  const int64_t axis = x - first.begin();
  ASSIGN_OR_RETURN(a, Slice(builder, a, axis, 0, *x * taken->front()));
  ASSIGN_OR_RETURN(b, Slice(builder, b, axis, 0, *y * (Dim(1) - taken->front())));
  return Concat(builder, {a, b}, axis);
}

}  // namespace

StatusOr<std::vector<Node*>> MergeBranches(ImportState& state, Node* condition, const Branch& then,
                                           const Branch& otherwise) {
  if (condition->type.dtype != DType::kBool || Product(condition->type.shape) != 1)
    return InvalidArgumentError("its condition is ", condition->type, ", and not one bool");
  if (then.results.size() != otherwise.results.size())
    return InvalidArgumentError("its branches differ in their numbers of results");
  const Graph& graph = state.builder.graph();
  const Intervals anything = RangesOf(graph.Counts(), {});
  const std::optional<Shape> known = KnownElements(*condition);
  for (int value = 0; known && value < 2; ++value) {
    const Branch &spared = value == 1 ? then : otherwise, &kept = value == 1 ? otherwise : then;
    const Intervals ranges = RangesWhile(graph, known->front(), value);
    const auto same = [&](const Node* a, const Node* b) {
      return AreAlikeAndEmpty(a->type, b->type, ranges);
    };
    if (std::ranges::equal(spared.results, kept.results, same) &&
        CheckHarmless(kept, ranges).ok() && CheckHarmless(spared, anything).ok())
      return kept.results;
  }
  for (const Branch* branch : {&then, &otherwise}) {
    RETURN_IF_ERROR(
        Annotate(CheckHarmless(*branch, anything), "a branch might fail when it is not taken"));
    for (const Node* node : branch->nodes) {
      if (MayMeetBadIndex(*node))
        return InvalidArgumentError(*node, " might meet a bad index when its branch is not taken");
      if (node->has(kMultiplies) && state.for_partition)
        return InvalidArgumentError(*node, " would run even when its branch is not taken");
    }
  }
  auto other = otherwise.results.begin();
  return TryListOf(then.results, [&](Node* result) {
    return Choose(state.builder, condition, result, *other++);
  });
}

}  // namespace detfuse
