#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "passes/copies.h"
#include "passes/family.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

constexpr Layout kChannelsLast = Layout::kChannelsLast;

// Whether the plan decides where this value lives.
bool IsPlaced(const Node& node) { return node.computed() || node.is("concat"); }
bool IsMap(const Node& node) { return node.type.rank() == 4 && IsFloat(node.type.dtype); }

// An output or a concat claims a value: whatever computes it then writes straight into that
// memory. A value can be claimed once. One that cannot be claimed is copied.
class Claims {
 public:
  explicit Claims(Graph& graph) : graph_(graph), uses_(graph.CountUses()) {}

  void Run() {
    for (Output& output : graph_.outputs) {
      Claim(output.value, graph_.nodes.end(), output.value->type.dtype, true);
    }
    for (auto node = graph_.nodes.end(); node != graph_.nodes.begin();) {
      if (!(--node)->is("concat")) continue;
      for (Node*& operand : node->operands) Claim(operand, node, node->type.dtype, at_edge(*node));
    }
  }

  /// Whether the value lives in the caller's memory.
  bool at_edge(const Node& node) const {
    const auto found = claimed_.find(&node);
    return found != claimed_.end() && found->second;
  }

 private:
  // The caller's strides may be slow to read, so a value with other uses stays inside.
  void Claim(Node*& use, Graph::Position user, DType dtype, bool edge) {
    std::vector<const Node*> chain = {use};
    while (chain.back()->is("transpose")) chain.push_back(chain.back()->operands[0]);
    const bool taken = std::ranges::any_of(chain, [&](const Node* node) {
      return claimed_.contains(node) || (edge && uses_.at(node) > 1);
    });
    if (taken || !IsPlaced(*chain.back()) || use->type.dtype != dtype) {
      use = InsertCopy(graph_, user, use, dtype, use->type.layout);
      chain = {use};
    }
    for (const Node* node : chain) claimed_[node] = edge;
  }

  Graph& graph_;
  NodeMap<int> uses_;
  NodeMap<bool> claimed_;
};

// Whether the channels of a value that the plan does not place can be read as vectors.
bool HasChannelVectors(const Node& value) {
  int axis = 1;
  const Node* base = &value;
  for (; base->is("transpose"); base = base->operands[0]) axis = base->get<Ints>("perm")[axis];
  if (axis != InnermostAxis(base->type.layout, base->type.rank())) return false;
  if (base->is(OpKind::kConstant) && base == &value) return true;  // Packing pads it.
  return value.type.shape[1].IsKnownMultipleOf(2);
}

}  // namespace

Status AssignLayouts(Graph& graph, PassContext& context) {
  Claims claims(graph);
  claims.Run();
  if (context.options.native_edges) {
    for (Node& node : graph.nodes) {
      if (IsMap(node) && node.is(OpKind::kInput)) node.type.layout = kChannelsLast;
    }
    for (const Output& output : graph.outputs) {
      if (IsMap(*output.value)) output.value->type.layout = kChannelsLast;
    }
  }

  Conversions conversions(graph);
  const auto is_channels_last = [](const Node* node) { return node->type.layout == kChannelsLast; };
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    if (IsPlaced(*node) && IsMap(*node) && !claims.at_edge(*node) &&
        (node->is(OpKind::kAnchor) || std::ranges::any_of(node->operands, is_channels_last))) {
      node->type.layout = kChannelsLast;
    }
    if (!node->is(OpKind::kAnchor)) continue;
    const Family family = ChooseFamily(*node, context.options);
    for (size_t i = node->op->data_operand; i < node->operands.size(); ++i) {
      Node*& operand = node->operands[i];
      const bool by_filter = family == Family::kConvDepthwise && i == 1;
      const Layout layout = by_filter ? Layout::kFiltersLast : kChannelsLast;
      // The other families read any layout, and a conversion would cost them more than it saves.
      const bool insists = IsGemm(family) || family == Family::kRoiAlign;
      if (IsPlaced(*operand)) {
        operand->type.layout = layout;
      } else if (insists ? !HasChannelVectors(*operand)
                         : by_filter && operand->is(OpKind::kConstant) &&
                               operand->type.layout != layout) {
        RETURN_IF_ERROR(conversions.Apply(node, operand, operand->type.dtype, layout));
      }
    }
  }
  return {};
}

}  // namespace detfuse
