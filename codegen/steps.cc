#include "codegen/steps.h"

#include <span>

#include "codegen/ranking.h"
#include "passes/analysis/chain.h"
#include "passes/analysis/sections.h"

namespace detfuse {
namespace {

using Groups = std::span<const Nodes>;

Step Describe(Groups groups, int index) {
  Step step;
  step.kind = Cat(groups[0][0]->group->family);
  step.name = Cat("k", index, "_", step.kind);
  for (const Nodes& group : groups) {
    for (const Node* node : group) {
      step.ops.push_back(node->op->name);
      if (!node->source.empty() && std::ranges::count(step.sources, node->source) == 0)
        step.sources.push_back(node->source);
    }
  }
  std::optional<Dim> elements;
  for (const Nodes& group : groups) {
    const Nodes body = GroupParts(group).body;
    for (size_t i = 0; i < body.size(); ++i) {
      if (i > 0 && body[i]->type.shape == body[i - 1]->type.shape) continue;
      const Dim count = Product(body[i]->type.shape);
      elements = elements ? Max(*elements, count) : count;
    }
  }
  step.elements = elements.value_or(0);
  return step;
}

void Append(Variant& all, Variant part) {
  const bool first = all.launches.empty();
  all.description += (first ? "" : " + ") + part.description;
  AddConditions(all.guard, part.guard);
  std::ranges::move(part.launches, std::back_inserter(all.launches));
  all.scratch.insert(all.scratch.end(), part.scratch.begin(), part.scratch.end());
}

class StepMaker {
 public:
  StepMaker(const Graph& graph, Lowering& lowering, const CandidateOptions& options)
      : lowering_(lowering),
        views_(lowering.storage.views),
        options_(options),
        typical_(TypicalSizes(graph.InputPorts())),
        uses_(graph.CountUses()) {
    for (const Node& node : graph.nodes) positions_.emplace(&node, positions_.size());
  }

  StatusOr<Steps> Run(Groups groups) {
    while (!groups.empty()) {
      const Offer alone = OfferFor(groups[0], true);
      const std::optional<Offer> chain = OfferChain(groups, alone);
      const bool chains = chain && !options_.all_candidates;
      RETURN_IF_ERROR(Add(groups.first(1 + chains), chains ? *chain : alone));
      if (chain && !chains) RETURN_IF_ERROR(Add(groups.first(2), *chain));
      groups = groups.subspan(1 + chains);
    }
    return std::move(made_);
  }

 private:
  Offer OfferFor(const Nodes& group, bool guarded) {
    return {std::make_unique<VariantBuilder>(group, lowering_, guarded),
            lowering_.backend.propose ? ShapeKey(group) : "", typical_, options_.tuned};
  }

  // The map that a chained conv takes from registers, if nothing else needs it in memory.
  const Node* Unstored(Groups groups) const {
    if (groups.size() < 2) return nullptr;
    const Node* map = &GroupParts(groups[1]).lead().data();
    int outside = uses_.at(map) - 1;
    for (const Node* node : groups[0]) outside -= std::ranges::count(node->operands, map);
    return outside == 0 ? map : nullptr;
  }

  // For the first two groups, if one kernel can compute both and that seems faster.
  std::optional<Offer> OfferChain(Groups groups, const Offer& first) {
    PassContext& context = lowering_.context;
    if (groups.size() < 2 || first.candidates.empty() || !context.options.fuse ||
        !CanChain(groups[0], groups[1], lowering_.storage)) {
      return std::nullopt;
    }
    const Offer second = OfferFor(groups[1], true);
    Offer both(std::make_unique<VariantBuilder>(groups[0], groups[1], Unstored(groups) == nullptr,
                                                lowering_),
               Cat(first.shape, " | ", second.shape), typical_, options_.tuned);
    if (both.candidates.empty() || second.candidates.empty()) return std::nullopt;
    // What was measured outranks what was not.
    const bool timed = both.measured || first.measured || second.measured;
    const auto time = [&](const Offer& offer) {
      return timed ? offer.measured.value_or(1e12) : offer.candidates[0].microseconds;
    };
    const bool faster = (both.measured || !timed) && time(both) < time(first) + time(second);
    if ((!faster && !options_.all_candidates) ||
        !context.MayRewrite("chain", {groups[0][0], groups[1][0]})) {
      return std::nullopt;
    }
    return both;
  }

  // A kernel or more for each group, none of which needs a check.
  StatusOr<Variant> Proven(Groups groups, bool guarded, const std::string& step) {
    Variant all;
    for (const Nodes& group : groups) {
      const Offer offer = OfferFor(group, guarded);
      ASSIGN_OR_RETURN(Variant part, offer.builder->Build(offer.BestProven(), step));
      Append(all, std::move(part));
    }
    if (const Node* map = Unstored(groups)) all.scratch.push_back(views_.at(map).buffer);
    return all;
  }

  Status Add(Groups groups, const Offer& offer) {
    Step& step = made_.steps.emplace_back(Describe(groups, made_.steps.size()));
    std::vector<Variant>& variants = step.variants;
    std::vector<const Candidate*> chosen = {offer.candidates.empty() ? nullptr
                                                                     : &offer.candidates[0]};
    if (options_.all_candidates && chosen[0]) chosen = offer.Shortlist(options_.shortlist);
    for (const Candidate* candidate : chosen) {
      ASSIGN_OR_RETURN(variants.emplace_back(), offer.builder->Build(candidate, step.name));
    }
    for (const bool guarded : {true, false}) {
      if (guarded ? !variants.back().unproven : variants.back().guard.empty()) continue;
      ASSIGN_OR_RETURN(Variant fallback, Proven(groups, guarded, step.name));
      variants.push_back(std::move(fallback));
    }
    step.load_lanes = offer.builder->load_lanes();
    step.epilogue_lanes =
        lowering_.backend.compiler.ok() ? groups.back()[0]->group->epilogue_lanes : 1;
    if (const int widest = lowering_.backend.cpu_lanes)
      step.epilogue_lanes = std::min(step.epilogue_lanes, widest);
    if (chosen[0]) step.shape = offer.shape;
    std::ranges::copy(offer.refusals, std::back_inserter(lowering_.context.refusals));
    NoteMemory(groups, step);
    return {};
  }

  void NoteMemory(Groups groups, Step& step) {
    BufferUse& use = made_.uses.emplace_back();
    std::set<const Node*> seen = {Unstored(groups)};
    const auto note = [&](const Node* value, bool writes) {
      const auto found = views_.find(value);
      if (found == views_.end() || !seen.insert(value).second) return;
      const View& view = found->second;
      if (view.buffer >= 0) (writes ? use.writes : use.reads).push_back(view.buffer);
      if (view.edge) (writes ? use.edge_writes : use.edge_reads).push_back(Cat(view.base));
      if (!step.shape.empty()) (writes ? step.writes : step.reads).push_back(view.region());
    };
    for (const Nodes& group : groups) {
      for (const Node* node : group) {
        for (const Node* operand : node->operands) note(operand, false);
        Step::Computed& computed = step.computes.emplace_back(Step::Computed{positions_.at(node)});
        if (views_.contains(node) && !seen.contains(node))
          computed.region = views_.at(node).region();
        note(node, true);
      }
    }
    for (const Variant& variant : step.variants)
      use.scratch.insert(use.scratch.end(), variant.scratch.begin(), variant.scratch.end());
  }

  Lowering& lowering_;
  const NodeMap<View>& views_;
  const CandidateOptions& options_;
  const Bindings typical_;
  const NodeMap<int> uses_;
  NodeMap<int> positions_;
  Steps made_;
};

}  // namespace

StatusOr<Steps> MakeSteps(const Graph& graph, Lowering& lowering, const CandidateOptions& options) {
  return StepMaker(graph, lowering, options).Run(graph.Groups());
}

}  // namespace detfuse
