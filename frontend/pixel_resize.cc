// A model may normalise, resize and pad its image for itself. A resize takes weighted means, so it
// can go before the normalisation, read the frame, and take the pad as its margins.
#include "frontend/pixels.h"
#include "ops/samplers.h"
#include "ops/view_builder.h"
#include "passes/analysis/rewrite.h"

namespace detfuse {
namespace {

// No pixel has this value, so it marks the margins.
constexpr float kOutside = -1;

// Null if the value has another use.
Node* OnlyUser(Graph& graph, const NodeMap<int>& uses, const Node* value) {
  if (uses.at(value) != 1) return nullptr;
  const auto user = std::ranges::find_if(
      graph.nodes, [&](const Node& node) { return Contains(node.operands, value); });
  return user == graph.nodes.end() || user->type.dtype != DType::kF32 ? nullptr : &*user;
}

// Whether it only gives `x` a batch axis of 1, or takes that away.
bool Rebatches(const Node& node, const Node& x) {
  const Shape &from = x.type.shape, &to = node.type.shape;
  return MovesUnitAxes(node) && (to.size() == 3 || to.size() == 4) &&
         std::equal(to.end() - 3, to.end(), from.end() - 3);
}

// Whether it scales or shifts each channel of `x`.
bool Normalises(const Node& node, const Node& x) {
  if (!node.is(op::kAdd, op::kSub, op::kMul, op::kDiv) || node.type.shape != x.type.shape)
    return false;
  const bool first = node.operands[0] == &x;
  const Node& other = *node.operands[first ? 1 : 0];
  const Shape& shape = other.type.shape;
  return other.is(OpKind::kConstant) && (first || !node.is(op::kDiv)) &&
         Product({shape.end() - std::min<size_t>(shape.size(), 2), shape.end()}) == 1;
}

Shape OfMap(Shape margins) {
  margins.insert(margins.begin(), 4 - margins.size(), 0);
  return margins;
}

// Whether it leaves the images and the channels as they are.
bool MovesOnlyPixels(const Node& sampler) {
  const std::vector<SampledAxis> axes = SampledAxes(sampler);
  return std::all_of(axes.begin(), axes.end() - 2,
                     [](const SampledAxis& axis) { return axis.rule == sampling::Rule::kKeep; });
}

}  // namespace

Status ResizeFramesFirst(Graph& graph, Node& floats) {
  const NodeMap<int> uses = graph.CountUses();
  Node *last = &floats, *next = OnlyUser(graph, uses, last);
  const auto advance = [&] { next = OnlyUser(graph, uses, last = next); };
  Nodes steps;
  for (; next && (Rebatches(*next, *last) || Normalises(*next, *last)); advance()) {
    if (!next->is(op::kReshape)) steps.push_back(next);
  }
  if (!next || !next->is(op::kResize) || last->type.shape != floats.type.shape ||
      !MovesOnlyPixels(*next) || !next->get(attr::kBefore).empty() ||
      !next->get(attr::kAfter).empty())
    return {};
  Node resize = *next;
  resize.operands = floats.operands;
  for (advance(); next && Rebatches(*next, *last);) advance();
  const bool pads = next && next->is(op::kPad) && MovesOnlyPixels(*next) &&
                    next->get(attr::kPadMode) == sampling::Rule::kConstant;
  if (pads) {
    last = next;
    for (const auto& side : {attr::kBefore, attr::kAfter})
      resize.attributes.Set(side, OfMap(last->get(side)));
    resize.attributes.Set(attr::kValue, kOutside);
  }

  Builder builder(graph, std::ranges::find(graph.nodes, last, [](Node& node) { return &node; }));
  ASSIGN_OR_RETURN(Node * sampled, builder.Insert(std::move(resize)));
  Node* x = sampled;
  for (const Node* step : steps) {
    Node moved = *step;
    moved.operands[moved.operands[0]->is(OpKind::kConstant) ? 1 : 0] = x;
    ASSIGN_OR_RETURN(x, builder.Insert(std::move(moved)));
  }
  builder.set_source(LabelOf(*last));
  if (pads) {
    const auto number = [&](float value) { return builder.Constant(Tensor::Scalar(value)); };
    ASSIGN_OR_RETURN(Node * outside, builder.Add(Op(op::kEqual), {sampled, number(kOutside)}));
    ASSIGN_OR_RETURN(x, builder.Add(Op(op::kWhere), {outside, number(FillOf(*last)), x}));
  }
  ASSIGN_OR_RETURN(x, Reshape(builder, x, last->type.shape));
  return RewriteEach(graph, [&](Builder&, Node& node) { return &node == last ? x : nullptr; });
}

}  // namespace detfuse
