#include "tools/debug/ties.h"

#include <cmath>
#include <span>

#include "compiler/compare.h"
#include "ir/verifier.h"
#include "ops/ops.h"
#include "passes/analysis/ranges.h"

namespace detfuse {
namespace {

bool Same(const Tensor& a, const Tensor& b) {
  return Compare(a, b).value_or(Difference{INFINITY}).error == 0;
}

// Moves every element by this share of the largest.
StatusOr<Tensor> Shifted(const Tensor& tensor, double share) {
  ASSIGN_OR_RETURN(Tensor shifted, Copy(tensor, DType::kF32));
  const auto step = static_cast<float>(share * LargestMagnitude(shifted));
  for (float& x : std::span(shifted.as<float>(), shifted.size())) x += step;
  return shifted;
}

template <class T>
void TakeNearer(const Tensor& best, const Tensor& other, const Tensor& goal) {
  for (int64_t i = 0, count = best.size(); i < count; ++i) {
    const auto gap = [&](const Tensor& from) {
      return std::abs(static_cast<double>(from.as<T>()[i]) - static_cast<double>(goal.as<T>()[i]));
    };
    if (gap(other) < gap(best)) best.as<T>()[i] = other.as<T>()[i];
  }
}

// What is not stored is worked out from what is.
StatusOr<Tensor> ValueOf(const Node& node, NodeMap<Tensor>& values, const Bindings& bindings) {
  if (node.is(OpKind::kConstant)) return node.value;
  if (values.contains(&node)) return values.at(&node);
  ASSIGN_OR_RETURN(std::vector<Tensor> operands, TryListOf(node.operands, [&](const Node* operand) {
                     return ValueOf(*operand, values, bindings);
                   }));
  ASSIGN_OR_RETURN(const Tensor value, EvaluateOn(node, std::move(operands), bindings));
  return values[&node] = value;
}

}  // namespace

bool Selects(const Node& node) {
  const auto is_float = [](const Node* operand) { return IsFloat(operand->type.dtype); };
  return node.is(OpKind::kAnchor) && !IsFloat(node.type.dtype) &&
         (node.counts() || std::ranges::any_of(node.operands, is_float));
}

StatusOr<std::vector<Ballot>> ReadBallots(Job job) {
  if (std::ranges::none_of(job.model.nodes, Selects)) return std::vector<Ballot>();
  Graph fused;
  job.options.observe = KeepLast(fused);
  job.options.dumps = false;
  ASSIGN_OR_RETURN(Compiled compiled, Compile(job.model, job.options));
  const Nodes nodes = fused.AllNodes();
  NodeSet stored, wanted;
  for (const Step& step : compiled.plan.steps) {
    for (const auto& [position, region] : step.computes) {
      if (region) stored.insert(nodes[position]);
    }
  }
  for (const Node* node : nodes) {
    if (!Selects(*node)) continue;
    WalkBack({node->operands.begin(), node->operands.end()}, [&](const Node* read) {
      return wanted.insert(read).second && !stored.contains(read);
    });
  }

  NodeMap<Tensor> values;
  ASSIGN_OR_RETURN(const Call call, MakeCall(job.flags, compiled.plan, job.inputs));
  for (size_t i = 0; i < call.inputs.size(); ++i) values[nodes[i]] = call.inputs[i];
  Bindings sizes;
  const std::vector<Count> counts = compiled.plan.counts;
  const auto keep = [&](Execution& execution, const Step& step, const Bindings& bindings,
                        const Work& run) -> Status {
    RETURN_IF_ERROR(run());
    ASSIGN_OR_RETURN(sizes, WithTrueCounts(execution, counts, bindings));
    for (const auto& [position, region] : step.computes) {
      if (!region || !wanted.contains(nodes[position])) continue;
      ASSIGN_OR_RETURN(const Tensor value, execution.Download(Evaluate(*region, sizes)));
      ASSIGN_OR_RETURN(values[nodes[position]], Copy(value, value.dtype));
    }
    return {};
  };
  RETURN_IF_ERROR(
      RunPlan(job.device, job.flags, std::move(compiled.plan), job.inputs, keep).status());

  std::vector<Ballot> ballots;
  if (sizes.empty()) return ballots;  // No step ran.
  for (const Node* node : nodes) {
    if (stored.contains(node) && wanted.contains(node) && !values.contains(node)) {  // Skipped.
      ASSIGN_OR_RETURN(values[node],
                       Tensor::Allocate(node->type.dtype, Evaluate(node->type.shape, sizes)));
    }
    if (!Selects(*node)) continue;
    ASSIGN_OR_RETURN(auto operands, TryListOf(node->operands, [&](const Node* operand) {
                       return ValueOf(*operand, values, sizes);
                     }));
    ballots.push_back({LabelOf(*node), std::move(operands)});
  }
  return ballots;
}

StatusOr<Results> Follower::Run(const Graph& graph, const std::vector<Tensor>& inputs, int threads,
                                const decltype(Watcher::after)& after) {
  if (ballots_.empty()) return Interpret(graph, inputs, threads, {.after = after});
  ASSIGN_OR_RETURN(std::vector<Condition> requirements, Verify(graph));
  TakeCounts(graph, requirements);
  ASSIGN_OR_RETURN(bindings_, BindShapes(graph.InputPorts(), inputs, requirements));
  Status status;
  std::vector<Tensor> read;
  const auto follow = [&](const Node& node, std::vector<Tensor>& operands) {
    read = operands;
    if (Selects(node)) status.Update(Follow(node, operands));
  };
  const auto inspect = [&](const Node& node, const Tensor& value) {
    status.Update(Inspect(node, read, value));
    if (after) after(node, value);
  };
  ASSIGN_OR_RETURN(Results results, Interpret(graph, inputs, threads, {follow, inspect}));
  RETURN_IF_ERROR(status);
  return results;
}

// Passes may merge and move selections, so any ballot will do that is near enough. Those with the
// same label, and then with the nearest place, go first.
Status Follower::Follow(const Node& selection, std::vector<Tensor>& operands) {
  Ints order = AllAxes(ballots_.size());
  std::ranges::stable_sort(order, {}, [&](int64_t place) {
    return std::pair(ballots_[place].label != LabelOf(selection),
                     std::abs(place - std::ssize(selected)));
  });
  for (size_t i = 0; i < operands.size(); ++i) {
    const Node& operand = *selection.operands[i];
    for (size_t k = 0; k < order.size() && rounded_.contains(&operand); ++k) {
      if (i >= ballots_[order[k]].operands.size()) continue;
      const Tensor& theirs = ballots_[order[k]].operands[i];
      ASSIGN_OR_RETURN(const Tensor own, Nearest(operand, operands[i], theirs));
      ASSIGN_OR_RETURN(const Difference worst, Compare(theirs, own));
      if (worst.error > tolerance_) continue;
      operands[i] = theirs;
      break;
    }
  }
  selected[&selection] = operands;
  return {};
}

// `operands` are the node's own, before any ballot.
Status Follower::Inspect(const Node& node, const std::vector<Tensor>& operands,
                         const Tensor& value) {
  if (Selects(node)) {
    if (!Same(EvaluateOn(node, operands, bindings_).value_or(value), value)) ties.push_back(&node);
    if (node.counts()) bindings_[CountOf(node).symbol] = value.shape[0];
    return {};
  }
  const auto rounded = [&](const Node* operand) { return rounded_.contains(operand); };
  if ((node.computed() && IsFloat(node.type.dtype)) || std::ranges::any_of(node.operands, rounded))
    rounded_.insert(&node);

  // A quantiser's step is within the tolerance.
  const bool jumps = node.is(OpKind::kPointwise) && !node.is(op::kQuantize) &&
                     (!IsFloat(node.type.dtype) || node.has(kWhole));
  std::array<Tensor, 2> outcomes;
  for (const int side : {0, 1}) {
    std::vector<Tensor> moved = operands;
    bool doubtful = false;
    for (size_t i = 0; i < moved.size(); ++i) {
      const Node* operand = node.operands[i];
      const bool shifts = jumps && rounded(operand) && IsFloat(operand->type.dtype);
      doubtful |= shifts || doubts_.contains(operand);
      if (doubts_.contains(operand)) moved[i] = doubts_.at(operand)[side];
      if (!shifts) continue;
      ASSIGN_OR_RETURN(moved[i], Shifted(moved[i], (side + i) % 2 ? tolerance_ : -tolerance_));
    }
    if (!doubtful) return {};
    const StatusOr<Tensor> outcome = EvaluateOn(node, std::move(moved), bindings_);
    if (!outcome.ok()) return {};  // An index has strayed, so the device did not go that way.
    outcomes[side] = *outcome;
  }
  if (Same(outcomes[0], value) && Same(outcomes[1], value)) return {};
  if (node.type.dtype == DType::kBool) {  // So that `and` and `or` keep both extremes.
    uint8_t *low = outcomes[0].as<uint8_t>(), *high = outcomes[1].as<uint8_t>();
    for (int64_t i = 0, count = value.size(); i < count; ++i) {
      if (low[i] > high[i]) std::swap(low[i], high[i]);
    }
  }
  doubts_[&node] = std::move(outcomes);
  return {};
}

StatusOr<Tensor> Follower::Nearest(const Node& node, const Tensor& own, const Tensor& got) const {
  if (!doubts_.contains(&node) || own.shape != got.shape) return own;
  const DType wide = IsFloat(own.dtype) ? DType::kF32 : DType::kI64;
  ASSIGN_OR_RETURN(Tensor best, Copy(own, wide));
  ASSIGN_OR_RETURN(const Tensor goal, Convert(got, wide));
  for (const Tensor& outcome : doubts_.at(&node)) {
    if (outcome.shape != own.shape) continue;
    ASSIGN_OR_RETURN(const Tensor other, Convert(outcome, wide));
    (wide == DType::kF32 ? TakeNearer<float> : TakeNearer<int64_t>)(best, other, goal);
  }
  return Convert(best, own.dtype);
}

StatusOr<std::string> SettleTies(Job& job, const Results& got, Results& expected) {
  const Graph& model = job.model;
  const double tolerance = Tolerance(model, job.options.precision);
  bool agrees = true;
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    ASSIGN_OR_RETURN(const Difference worst, Compare(got.outputs[i], expected.outputs[i],
                                                     QuantiserStep(*model.outputs[i].value)));
    agrees &= worst.error <= tolerance;
  }
  ASSIGN_OR_RETURN(const auto ballots, agrees ? std::vector<Ballot>() : ReadBallots(job));
  if (ballots.empty()) return "";
  Follower follower(ballots, tolerance);
  ASSIGN_OR_RETURN(expected, follower.Run(model, job.inputs, job.options.threads));
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    Tensor& output = expected.outputs[i];
    ASSIGN_OR_RETURN(output, follower.Nearest(*model.outputs[i].value, output, got.outputs[i]));
  }
  job.selected = std::move(follower.selected);
  const Nodes& ties = follower.ties;
  if (ties.empty()) return "";
  return Cat(*ties[0], ties.size() > 1 ? Cat(" (and ", ties.size() - 1, " more)") : "",
             " met a near-tie: it chose otherwise than on ref, from operands that are within the "
             "tolerance. So ref was run again, with the device's operands for each selection");
}

}  // namespace detfuse
