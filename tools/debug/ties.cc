#include "tools/debug/ties.h"

#include <cmath>

#include "compiler/compare.h"
#include "ir/verifier.h"
#include "ops/ops.h"
#include "passes/analysis/ranges.h"

namespace detfuse {
namespace {

bool Same(const Tensor& a, const Tensor& b) {
  return Compare(a, b).value_or(Difference{INFINITY}).error == 0;
}

bool Quantises(const Node& node) { return node.is(op::kQuantize); }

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

// A matrix that became a map has its elements in the order of channels-last.
Status AddStored(Evidence& evidence, const Node& node, const Tensor& value) {
  for (const Layout layout : {Layout::kRowMajor, Layout::kChannelsLast}) {
    if (layout == Layout::kChannelsLast && value.rank() != 4) continue;
    ASSIGN_OR_RETURN(const Tensor dense, Convert(value, DType::kF32, layout));
    evidence.stored.push_back(
        {LabelOf(node), {dense.as<float>(), dense.as<float>() + dense.size()}});
  }
  return {};
}

bool ReadsUnseenQuantiser(const Node& conv, NodeSet known) {
  bool found = false;
  WalkBack({&conv.data()}, [&](const Node* node) {
    if (!known.insert(node).second) return false;
    found |= Quantises(*node);
    return true;
  });
  return found;
}

}  // namespace

bool Selects(const Node& node) {
  const auto is_float = [](const Node* operand) { return IsFloat(operand->type.dtype); };
  return node.is(OpKind::kAnchor) && !IsFloat(node.type.dtype) &&
         (node.counts() || std::ranges::any_of(node.operands, is_float));
}

StatusOr<Evidence> GatherEvidence(Job job) {
  const bool quantised = std::ranges::any_of(job.model.nodes, Quantises);
  Evidence evidence;
  if (!quantised && std::ranges::none_of(job.model.nodes, Selects)) return evidence;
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
  if (quantised) wanted = stored;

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

  if (sizes.empty()) return evidence;  // No step ran.
  NodeSet in_memory;
  const auto is_in_memory = [&](const Node* node) { return in_memory.contains(node); };
  for (const Node* node : nodes) {
    if (stored.contains(node) && wanted.contains(node) && !values.contains(node)) {  // Skipped.
      ASSIGN_OR_RETURN(values[node],
                       Tensor::Allocate(node->type.dtype, Evaluate(node->type.shape, sizes)));
    }
    if (node->computed() ? stored.contains(node)
                         : std::ranges::all_of(node->operands, is_in_memory))
      in_memory.insert(node);
    if (quantised && is_in_memory(node) && !node->leaf()) {
      ASSIGN_OR_RETURN(const Tensor value, ValueOf(*node, values, sizes));
      RETURN_IF_ERROR(AddStored(evidence, *node, value));
    }
    if (quantised && node->has(kMultiplies) && ReadsUnseenQuantiser(*node, in_memory))
      evidence.unseen.insert(LabelOf(*node));
    if (!Selects(*node)) continue;
    ASSIGN_OR_RETURN(auto operands, TryListOf(node->operands, [&](const Node* operand) {
                       return ValueOf(*operand, values, sizes);
                     }));
    evidence.ballots.push_back({LabelOf(*node), std::move(operands)});
  }
  return evidence;
}

StatusOr<Results> Follower::Run(const Graph& graph, const std::vector<Tensor>& inputs, int threads,
                                const decltype(Watcher::after)& after) {
  if (evidence_.empty()) return Interpret(graph, inputs, threads, {.after = after});
  ASSIGN_OR_RETURN(std::vector<Condition> requirements, Verify(graph));
  TakeCounts(graph, requirements);
  ASSIGN_OR_RETURN(bindings_, BindShapes(graph.InputPorts(), inputs, requirements));
  Status status;
  std::vector<Tensor> read;
  const auto held = [&](const Node& node, const Tensor& own) {
    return taken_.contains(&node) ? taken_.at(&node) : own;
  };
  const auto follow = [&](const Node& node, std::vector<Tensor>& operands) {
    for (size_t i = 0; i < operands.size(); ++i) operands[i] = held(*node.operands[i], operands[i]);
    read = operands;
    if (Selects(node)) status.Update(Follow(node, operands));
  };
  const auto inspect = [&](const Node& node, const Tensor& value) {
    status.Update(Inspect(node, read, value));
    if (after) after(node, held(node, value));
  };
  ASSIGN_OR_RETURN(Results results, Interpret(graph, inputs, threads, {follow, inspect}));
  RETURN_IF_ERROR(status);
  for (size_t i = 0; i < results.outputs.size(); ++i) {
    Tensor& output = results.outputs[i];
    ASSIGN_OR_RETURN(output, Convert(held(*graph.outputs[i].value, output), output.dtype));
  }
  return results;
}

// Passes may merge and move selections, so any ballot will do that is near enough. Those with the
// same label, and then with the nearest place, go first.
Status Follower::Follow(const Node& selection, std::vector<Tensor>& operands) {
  const auto& ballots = evidence_.ballots;
  Ints order = AllAxes(ballots.size());
  std::ranges::stable_sort(order, {}, [&](int64_t place) {
    return std::pair(ballots[place].label != LabelOf(selection),
                     std::abs(place - std::ssize(selected)));
  });
  for (size_t i = 0; i < operands.size(); ++i) {
    const Node& operand = *selection.operands[i];
    for (size_t k = 0; k < order.size() && doubts.Rounded(operand); ++k) {
      if (i >= ballots[order[k]].operands.size()) continue;
      const Tensor& theirs = ballots[order[k]].operands[i];
      ASSIGN_OR_RETURN(const Tensor own, doubts.Nearest(operand, operands[i], theirs));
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
  if (evidence_.stored.empty()) return doubts.Add(node, operands, value, bindings_, false);

  // A conv's map that was in memory is still in doubt only if it was wrong. Bounds would then grow
  // from layer to layer, until they excused it.
  const bool unseen = node.has(kMultiplies) && evidence_.unseen.contains(LabelOf(node));
  RETURN_IF_ERROR(doubts.Add(node, operands, value, bindings_, unseen));
  if (node.has(kMultiplies) && !unseen) doubts.Forget(node);
  return doubts.Has(node) ? Settle(node, value) : OkStatus();
}

// The values with its own label go first, since a small tensor may pass for another.
Status Follower::Settle(const Node& node, const Tensor& value) {
  ASSIGN_OR_RETURN(const Numbers own, ToVector<float>(value));
  const double allowed = IsFloat(value.dtype) ? tolerance_ * LargestMagnitude(value) : 0;
  for (const bool namesakes : {true, false}) {
    for (const auto& [label, elements] : evidence_.stored) {
      if ((label == LabelOf(node)) != namesakes || !doubts.Admits(node, own, elements, allowed))
        continue;
      ASSIGN_OR_RETURN(const Tensor theirs, Tensor::Allocate(DType::kF32, value.shape));
      std::ranges::copy(elements, theirs.as<float>());
      ASSIGN_OR_RETURN(taken_[&node], doubts.Nearest(node, value, theirs));
      ASSIGN_OR_RETURN(const Numbers taken, ToVector<float>(taken_[&node]));
      for (size_t i = 0; i < own.size(); ++i) turned += std::islessgreater(own[i], taken[i]);
      ++settled;
      doubts.Forget(node);
      return {};
    }
  }
  return {};
}

StatusOr<std::string> SettleTies(Job& job, const Results& got, Results& expected) {
  const Graph& model = job.model;
  const double tolerance = SettledTolerance(model, job.options.precision);
  bool agrees = true;
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    ASSIGN_OR_RETURN(const Difference worst, Compare(got.outputs[i], expected.outputs[i]));
    agrees &= worst.error <= tolerance;
  }
  ASSIGN_OR_RETURN(const Evidence evidence, agrees ? Evidence() : GatherEvidence(job));
  if (evidence.empty()) return "";
  Follower follower(evidence, tolerance);
  ASSIGN_OR_RETURN(expected, follower.Run(model, job.inputs, job.options.threads));
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    Tensor& output = expected.outputs[i];
    ASSIGN_OR_RETURN(output,
                     follower.doubts.Nearest(*model.outputs[i].value, output, got.outputs[i]));
  }
  job.selected = std::move(follower.selected);
  std::string text;
  if (follower.turned > 0) {
    text = Cat(
        "ref was run again layer by layer, from ", follower.settled,
        " of the device's own tensors. In those, near-ties of quantisers went otherwise than on "
        "ref in ",
        follower.turned, " elements, and nothing else differed\n");
  }
  if (const Nodes& ties = follower.ties; !ties.empty()) {
    text +=
        Cat(*ties[0], ties.size() > 1 ? Cat(" (and ", ties.size() - 1, " more)") : "",
            " met a near-tie: it chose otherwise than on ref, from operands that are within the "
            "tolerance. So ref was run again, with the device's operands for each selection\n");
  }
  return text;
}

}  // namespace detfuse
