#include <algorithm>
#include <cmath>

#include "passes/analysis/ranges.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

// `x * scale + shift`, for each channel.
struct Affine {
  std::vector<double> scale, shift;
};

// The value of an operand for each channel, if it is a constant that varies along no other axis.
std::optional<std::vector<double>> ChannelValues(const Node& node, int operand, int64_t channels) {
  const Node& constant = *node.operands[operand];
  if (!constant.is(OpKind::kConstant)) return std::nullopt;
  const Ints& shape = constant.value.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && FirstAxis(node, operand) + axis != 1) return std::nullopt;
  }
  const StatusOr<Tensor> wide = Convert(constant.value, DType::kF32);
  if (!wide.ok()) return std::nullopt;
  std::vector<double> values(channels);
  for (int64_t c = 0; c < channels; ++c) values[c] = wide->as<float>()[wide->size() == 1 ? 0 : c];
  return values;
}

// What `node` does to its operand `x`, if that is affine in each channel.
std::optional<Affine> AffineOf(const Node& node, int x, int64_t channels) {
  const bool adds = node.is(op::kAdd, op::kBiasAdd);
  const bool either_side = node.is(op::kAdd, op::kSub, op::kMul);
  if (!either_side && (x != 0 || !(adds || node.is(op::kDiv, op::kBatchNorm)))) return {};
  std::vector<std::vector<double>> in;
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    if (i == x) continue;
    std::optional<std::vector<double>> values = ChannelValues(node, i, channels);
    if (!values) return std::nullopt;
    in.push_back(*std::move(values));
  }
  Affine affine{std::vector<double>(channels, 1), std::vector<double>(channels, 0)};
  for (int64_t c = 0; c < channels; ++c) {
    double &scale = affine.scale[c], &shift = affine.shift[c];
    if (adds) {
      shift = in[0][c];
    } else if (node.is(op::kSub)) {
      scale = x == 0 ? 1 : -1;
      shift = -scale * in[0][c];
    } else if (node.is(op::kBatchNorm)) {
      scale = in[0][c] / std::sqrt(in[3][c] + in[4][c]);
      shift = in[1][c] - in[2][c] * scale;
    } else {
      scale = node.is(op::kMul) ? in[0][c] : 1 / in[0][c];
    }
  }
  return affine;
}

struct Match {
  const Node* conv;
  Affine affine;  // Everything between the conv and the matched node's result.
  bool scales;
  std::vector<const Node*> steps;  // The conv and its bias, if it has one.
};

// Matches `node(conv)` or `node(conv + bias)`, when folding would save work.
std::optional<Match> MatchAt(const Node& node) {
  const auto varies = [](const Node* operand) { return !operand->is(OpKind::kConstant); };
  const int x = std::ranges::find_if(node.operands, varies) - node.operands.begin();
  if (!node.is(OpKind::kPointwise) || x == std::ssize(node.operands)) return std::nullopt;
  const Node* bias = node.operands[x]->is(op::kBiasAdd, op::kAdd) ? node.operands[x] : nullptr;
  const Node* conv = bias ? bias->operands[0] : node.operands[x];
  if (!conv->has(kConvolves) || !conv->operands[1]->is(OpKind::kConstant)) return std::nullopt;
  if (!IsFloat(conv->operands[1]->type.dtype)) return std::nullopt;
  if (conv->type.shape != node.type.shape || conv->operands[1]->value.size() == 0) return {};
  const int64_t channels = conv->operands[1]->value.shape[0];
  std::optional<Affine> affine = AffineOf(node, x, channels);
  if (!affine) return std::nullopt;
  const bool scales = node.is(op::kBatchNorm) || std::ranges::count(affine->scale, 1) != channels;
  if (!bias) return scales ? std::optional(Match{conv, *affine, true, {conv}}) : std::nullopt;
  const std::optional<std::vector<double>> before = ChannelValues(*bias, 1, channels);
  if (!before) return std::nullopt;
  for (int64_t c = 0; c < channels; ++c) affine->shift[c] += (*before)[c] * affine->scale[c];
  return Match{conv, *affine, scales, {conv, bias}};
}

StatusOr<Tensor> ScaleFilter(const Tensor& filter, const std::vector<double>& scale) {
  if (std::ranges::count(scale, 1) == std::ssize(scale)) return Convert(filter, DType::kF32);
  ASSIGN_OR_RETURN(Tensor scaled, Copy(filter, DType::kF32));
  float* weight = scaled.as<float>();
  for (const double factor : scale) {
    for (int64_t i = 0; i < scaled.strides[0]; ++i) *weight++ *= factor;
  }
  return scaled;
}

// `stored` is the type in which kernels will read `filter`.
Decision CheckRange(const Tensor& filter, const std::vector<double>& shift, DType stored) {
  const float* weights = filter.as<float>();
  const auto finite = [](float value) { return std::isfinite(value); };
  if (!std::all_of(weights, weights + filter.size(), finite) ||
      !std::ranges::all_of(shift, finite)) {
    return Decision::No("a folded weight or bias would not be finite");
  }
  if (stored != DType::kF16) return Decision::Yes();
  if (const float largest = LargestMagnitude(filter); !SuitsHalf(largest)) {
    return Decision::No("the largest folded weight, ", largest, ", would not suit f16");
  }
  return Decision::Yes();
}

// The node that replaces `node`, or null. The new nodes are added to `uses`.
StatusOr<Node*> Fold(Builder& builder, const Node& node, const Match& match, NodeMap<int>& uses,
                     PassContext& context) {
  const Node& filter = *match.conv->operands[1];
  const DType type = filter.type.dtype;
  ASSIGN_OR_RETURN(Tensor scaled, ScaleFilter(filter.value, match.affine.scale));
  Decision decision =
      CheckRange(scaled, match.affine.shift, type == DType::kF32 ? context.working_type() : type);
  for (const Node* step : match.steps) {
    if (uses.at(step) > 1) decision = Decision::No("the result of ", *step, " has another use");
  }
  if (!decision && match.scales)
    context.refusals.emplace_back("fold-batch-norm", Nodes{match.conv, &node}, decision.reason());
  if (!decision || !context.MayRewrite("fold-batch-norm", {match.conv, match.steps.back(), &node}))
    return nullptr;

  ASSIGN_OR_RETURN(scaled, Convert(scaled, type));
  ASSIGN_OR_RETURN(const Tensor bias, Tensor::Allocate(DType::kF32, {scaled.shape[0]}));
  std::ranges::copy(match.affine.shift, bias.as<float>());
  Node folded = *match.conv;
  folded.operands[1] = builder.Constant(scaled, filter.name);
  Node* new_bias = builder.Constant(bias);
  ASSIGN_OR_RETURN(Node * conv, builder.Insert(std::move(folded)));
  builder.set_source(node.source);
  ASSIGN_OR_RETURN(Node * result, builder.Add(Op(op::kBiasAdd), {conv, new_bias}));
  result->type = node.type;
  result->name = node.name;
  uses.emplace(result, int{uses.at(&node)});
  uses.emplace(conv, 1);
  return result;
}

}  // namespace

Status FoldBatchNorm(Graph& graph, PassContext& context) {
  NodeMap<int> uses = graph.CountUses();
  return RewriteEach(graph, [&](Builder& builder, const Node& node) -> StatusOr<Node*> {
    const std::optional<Match> match = MatchAt(node);
    return match ? Fold(builder, node, *match, uses, context) : nullptr;
  });
}

}  // namespace detfuse
