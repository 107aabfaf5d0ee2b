// Exporters ask NMS for every box that it would keep, and then take the first few.
//
// With a limit of n for each class, the first n rows stay as they were, and so does the count k if
// it was below n. Otherwise it is still at least n. So the graph cannot tell, if it reads no later
// row and asks only for min(k, n).
#include "ops/indexing.h"
#include "ops/selection.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

// Follows the rows of one `nms` through the graph, and finds the least n that suits all its uses.
class Demand {
 public:
  explicit Demand(const Node& nms) : count_(nms.type.shape[0]), rows_{&nms} {}

  int64_t most() const { return most_; }
  bool Follows(const Node* value) const { return rows_.contains(value); }

  void Note(const Node& user) {
    Attributes attributes = user.attributes;
    if (std::ranges::any_of(user.operands, [&](const Node* value) { return Follows(value); })) {
      if (user.is(op::kSlice) && user.get(attr::kAxis) == 0) {
        NoteSlice(user);
      } else if (KeepsRows(user)) {
        rows_.insert(&user);
        if (user.is(op::kReshape, op::kExpand))
          std::get<Shape>(attributes[attr::kShape.name])[0] = 0;
      } else {
        Need(kMaxExtent);
      }
    }
    ForEachExtent(attributes, [&](const Dim& extent) { NoteExtent(extent); });
  }

 private:
  void Need(int64_t rows) { most_ = std::max(most_, rows); }

  void NoteSlice(const Node& slice) {
    const Dim end = slice.get(attr::kStart) + slice.get(attr::kCount) * slice.get(attr::kStep);
    Need(slice.get(attr::kStep) > 0 ? end.Range({}, {}).most : kMaxExtent);
  }

  // Whether each of its rows follows from the same row of the operands that have the count.
  bool KeepsRows(const Node& node) const {
    const int rank = node.type.rank();
    if (rank == 0 || node.type.shape[0] != count_) return false;
    if (node.is(op::kReshape)) return true;
    const bool gathers = node.is(op::kGather), along_rows = gathers && node.get(attr::kAxis) == 0;
    if (!gathers && !node.is(OpKind::kPointwise) && !node.is(op::kSlice, op::kExpand) &&
        !(node.is(op::kConcat) && node.get(attr::kAxis) != 0)) {
      return false;
    }
    for (Node* const& operand : node.operands) {
      const Type& type = operand->type;
      const bool fits = along_rows && &operand == node.operands.data() ? !Follows(operand)
                        : Follows(operand)                             ? type.rank() == rank
                                           : type.rank() < rank || type.shape[0] == 1;
      if (!fits) return false;
    }
    return true;
  }

  // The count may only appear as in `min(count - 5, 100)`.
  void NoteExtent(const Dim& extent) {
    for (const auto& [coefficient, factors] : extent.terms()) {
      for (const auto& [function, symbol, arguments] : factors) {
        if (arguments.empty() && Dim::Symbol(symbol) == count_) Need(kMaxExtent);
        for (size_t i = 0; i < arguments.size(); ++i) {
          const std::optional<int64_t> offset = (arguments[i] - count_).constant();
          if (offset && function == static_cast<int>(dim::Function::kMin)) {
            Need((arguments[1 - i] - *offset).Range({}, {}).most);
          } else {
            NoteExtent(arguments[i]);
          }
        }
      }
    }
  }

  const Dim count_;
  NodeSet rows_;  // The values that have a row for each of its rows.
  int64_t most_ = 1;
};

}  // namespace

Status LimitSelections(Graph& graph, PassContext& context) {
  for (auto nms = graph.nodes.begin(); nms != graph.nodes.end(); ++nms) {
    if (!nms->is(op::kNms)) continue;
    const int64_t now = std::min(MostPerClass(*nms).Range({}, {}).most, kMaxExtent);
    Demand demand(*nms);
    for (auto user = std::next(nms); user != graph.nodes.end() && demand.most() < now; ++user)
      demand.Note(*user);
    const auto is_whole = [&](const Output& output) { return demand.Follows(output.value); };
    if (demand.most() < now && std::ranges::none_of(graph.outputs, is_whole) &&
        context.MayRewrite("limit-selections", {&*nms})) {
      nms->attributes.Set(attr::kLimit, Min(nms->get(attr::kLimit), demand.most()));
    }
  }
  return {};
}

}  // namespace detfuse
