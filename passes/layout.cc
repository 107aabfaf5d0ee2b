#include <algorithm>

#include "passes/analysis/family.h"
#include "passes/analysis/lane_check.h"
#include "passes/analysis/quantised.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

constexpr Layout kChannelsLast = Layout::kChannelsLast;

// Whether the plan decides where this value lives.
bool IsPlaced(const Node& node) {
  return node.computed() || (IsAliased(node) && IsInvertible(node));
}
bool IsMap(const Node& node) { return node.type.rank() == 4 && IsFloat(node.type.dtype); }

// An output, a concat or a merging reshape claims a value: whatever computes it then writes
// straight into that memory. A value can be claimed once. One that cannot be claimed is copied.
// Returns the values whose strides are foreign: not chosen for them, but the caller's or a
// reshape's.
NodeSet ClaimValues(Graph& graph, const PassContext& context) {
  const NodeMap<int> uses = graph.CountUses();
  NodeSet claimed, foreigners;
  // The strides in a view may follow from any count before it, which earlier nodes cannot know.
  NodeMap<int> counts_before;
  int counts = 0;
  for (const Node& node : graph.nodes)
    counts_before[&node] = std::exchange(counts, counts + node.counts());
  // Foreign strides may be slow to read, so a value with other uses keeps its own.
  const auto claim = [&](Node*& use, Graph::Position user, DType dtype, bool foreign) {
    Nodes chain = {use};
    while (IsInvertible(*chain.back()) && !IsAliased(*chain.back()))
      chain.push_back(&chain.back()->data());
    const bool taken = std::ranges::any_of(chain, [&](const Node* node) {
      return claimed.contains(node) || (foreign && uses.at(node) > 1);
    });
    const bool forbidden = user != graph.nodes.end() && user->is(op::kConcat) &&
                           !context.MayRewrite("concat-in-place", {&*user});
    const bool early =
        user != graph.nodes.end() && counts_before.at(chain.back()) != counts_before.at(&*user);
    if (taken || forbidden || early || !IsPlaced(*chain.back()) || use->type.dtype != dtype) {
      use = InsertCopy(graph, user, use, dtype, use->type.layout);
      if (forbidden) use->source = LabelOf(*user);
      chain = {use};
    }
    claimed.insert(chain.begin(), chain.end());
    if (foreign) foreigners.insert(chain.begin(), chain.end());
  };
  for (Output& output : graph.outputs)
    claim(output.value, graph.nodes.end(), output.value->type.dtype, true);
  for (auto node = graph.nodes.end(); node != graph.nodes.begin();) {
    if (!IsAliased(*--node)) continue;
    const bool foreign = node->is(op::kReshape) || foreigners.contains(&*node);
    for (Node*& operand : node->operands) claim(operand, node, node->type.dtype, foreign);
  }
  return foreigners;
}

// Whether the channels of a value that the plan does not place can be read as vectors.
bool HasChannelVectors(const Node& value, const Target& target) {
  if (value.is(OpKind::kConstant)) return value.type.layout == kChannelsLast;  // Packing pads it.
  const Decision pairs = target.register_lanes > 0 ? CheckContiguous(DefaultView(value), 1)
                                                   : CheckLanes(DefaultView(value), 1, 2);
  return pairs && pairs.guard().empty();
}

// A picture's few channels would leave most of a whole register empty as it is made.
bool SuitsPlanes(const Node& conv) {
  constexpr int64_t kMostBytes = 15;
  const Node& map = conv.data();
  if (conv.is(op::kIntegerConv))
    return map.type.shape[1].constant().value_or(kMaxExtent) <= kMostBytes;
  return conv.is(op::kConv) && map.elementwise() && map.type.shape[1] == 3;
}

}  // namespace

Status AssignLayouts(Graph& graph, PassContext& context) {
  const NodeSet foreigners = ClaimValues(graph, context);
  if (context.options.native_edges) {
    for (Node& node : graph.nodes) {
      if (IsMap(node) && node.is(OpKind::kInput)) node.type.layout = kChannelsLast;
    }
    for (const Output& output : graph.outputs) {
      if (IsMap(*output.value)) output.value->type.layout = kChannelsLast;
    }
  }

  const auto is_map = [bytes = HasIntegerConvs(graph)](const Node& node) {
    return IsMap(node) || (bytes && node.type.rank() == 4 && IsByte(node.type.dtype));
  };
  const auto is_channels_last = [&](const Node* value) {
    if (!value->is(op::kSlice) || !is_map(*value)) return value->type.layout == kChannelsLast;
    return DefaultView(*value).defaults.strides[1] == 1;
  };
  Conversions conversions(graph);
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    const bool prefers = node->is(OpKind::kAnchor) && !node->has(kReduces);
    if (IsPlaced(*node) && is_map(*node) && !foreigners.contains(&*node) &&
        (prefers || std::ranges::any_of(node->operands, is_channels_last))) {
      node->type.layout = kChannelsLast;
    }
    if (!node->is(OpKind::kAnchor)) continue;
    node->stage = std::make_shared<Stage>();
    ASSIGN_OR_RETURN(const Family* family, ResolveFamily(node->stage, {&*node}, context));
    for (int i = 0; prefers && i < node->count_maps(); ++i) {
      Node*& operand = node->operands[node->op->data_operand + i];
      const Layout layout = i == 1 ? family->filter_layout : kChannelsLast;
      // A family that reads any layout would lose more by a conversion than it saves.
      if (IsPlaced(*operand)) {
        const bool planar = i == 0 && context.target.register_lanes > 0 &&
                            !family->needs_vectors(*node, i) && SuitsPlanes(*node);
        if (!planar) operand->type.layout = layout;
      } else if (family->needs_vectors(*node, i)
                     ? !HasChannelVectors(*operand, context.target)
                     : layout != kChannelsLast && operand->is(OpKind::kConstant) &&
                           operand->type.layout != layout) {
        RETURN_IF_ERROR(conversions.Apply(node, operand, operand->type.dtype, layout));
      }
    }
  }
  return {};
}

}  // namespace detfuse
