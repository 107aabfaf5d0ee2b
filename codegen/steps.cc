#include "codegen/steps.h"

#include "passes/analysis/sections.h"

namespace detfuse {
namespace {

Step Describe(Stages stages, int index) {
  Step step;
  step.kind = stages[0][0]->stage->family;
  step.name = Cat("k", index, "_", step.kind);
  for (const Nodes& nodes : stages) {
    for (const Node* node : nodes) {
      step.ops.push_back(node->op->name);
      if (!node->source.empty() && std::ranges::count(step.sources, node->source) == 0)
        step.sources.push_back(node->source);
    }
  }
  std::optional<Dim> elements;
  for (const Nodes& nodes : stages) {
    const Nodes body = Sections(nodes).body;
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
      : lowering_(lowering), storage_(lowering.storage), options_(options) {
    for (const Node& node : graph.nodes) positions_.emplace(&node, positions_.size());
  }

  StatusOr<Steps> Run(const std::vector<Group>& groups) {
    for (const Stages group : groups) {
      if (group.size() > 1 && !options_.all_candidates) {
        const StatusOr<Ranking> chain = RankChain(group, lowering_, options_);
        if (chain.ok()) {
          RETURN_IF_ERROR(Add(group, *chain));
          continue;
        }
        // It was written by hand, or fused for another target.
        lowering_.context.refusals.emplace_back("chain", Nodes{group[0][0], group[1][0]},
                                                Cat(chain.status().message()));
      }
      for (Stages rest = group; !rest.empty(); rest = rest.subspan(1)) {
        RETURN_IF_ERROR(Add(rest.first(1), {rest.first(1), lowering_, true, options_}));
        if (rest.size() == 1 || !options_.all_candidates) continue;
        const StatusOr<Ranking> pair = RankChain(rest.first(2), lowering_, options_);
        if (pair.ok()) RETURN_IF_ERROR(Add(rest.first(2), *pair));
      }
    }
    return std::move(made_);
  }

 private:
  // A kernel or more for each stage, none of which needs a check.
  StatusOr<Variant> Proven(Stages stages, bool guarded, const std::string& step) {
    Variant all;
    for (const Nodes& nodes : stages) {
      const Ranking ranking({&nodes, 1}, lowering_, guarded, options_);
      ASSIGN_OR_RETURN(Variant part, ranking.builder->Build(ranking.BestProven(), step));
      Append(all, std::move(part));
    }
    for (const Node* map : Unstored(stages, storage_))
      all.scratch.push_back(storage_.views.at(map).buffer);
    return all;
  }

  Status Add(Stages stages, const Ranking& ranking) {
    Step& step = made_.steps.emplace_back(Describe(stages, made_.steps.size()));
    std::vector<Variant>& variants = step.variants;
    std::vector<const Candidate*> chosen = {ranking.candidates.empty() ? nullptr
                                                                       : &ranking.candidates[0]};
    if (options_.all_candidates && chosen[0]) chosen = ranking.Shortlist(options_.shortlist);
    for (const Candidate* candidate : chosen) {
      ASSIGN_OR_RETURN(variants.emplace_back(), ranking.builder->Build(candidate, step.name));
    }
    for (const bool guarded : {true, false}) {
      if (guarded ? !variants.back().unproven : variants.back().guard.empty()) continue;
      ASSIGN_OR_RETURN(Variant fallback, Proven(stages, guarded, step.name));
      variants.push_back(std::move(fallback));
    }
    step.load_lanes = ranking.builder->load_lanes();
    step.epilogue_lanes =
        lowering_.toolchain.compiler.ok() ? stages.back()[0]->stage->epilogue_lanes : 1;
    if (const int widest = lowering_.context.target.register_lanes)
      step.epilogue_lanes = std::min(step.epilogue_lanes, widest);
    step.shape = ranking.shape;
    std::ranges::copy(ranking.refusals, std::back_inserter(lowering_.context.refusals));
    NoteMemory(stages, step);
    return {};
  }

  void NoteMemory(Stages stages, Step& step) {
    BufferUse& use = made_.uses.emplace_back();
    const Nodes unstored = Unstored(stages, storage_);
    std::set<const Node*> seen(unstored.begin(), unstored.end());
    const auto note = [&](const Node* value, bool writes) {
      if (!storage_.ViewOf(value) || !seen.insert(value).second) return;
      const View& view = storage_.views.at(value);
      if (view.buffer >= 0) (writes ? use.writes : use.reads).push_back(view.buffer);
      if (view.boundary)
        (writes ? use.boundary_writes : use.boundary_reads).push_back(Cat(view.base));
      if (!step.shape.empty()) (writes ? step.writes : step.reads).push_back(view.region());
    };
    for (const Nodes& nodes : stages) {
      for (const Node* node : nodes) {
        for (const Node* operand : node->operands) note(operand, false);
        Step::Computed& computed = step.computes.emplace_back(Step::Computed{positions_.at(node)});
        if (storage_.ViewOf(node) && !seen.contains(node))
          computed.region = storage_.views.at(node).region();
        note(node, true);
      }
    }
    for (const Variant& variant : step.variants)
      use.scratch.insert(use.scratch.end(), variant.scratch.begin(), variant.scratch.end());
  }

  Lowering& lowering_;
  const Storage& storage_;
  const CandidateOptions& options_;
  NodeMap<int> positions_;
  Steps made_;
};

}  // namespace

StatusOr<Steps> MakeSteps(const Graph& graph, Lowering& lowering, const CandidateOptions& options) {
  return StepMaker(graph, lowering, options).Run(graph.Groups());
}

}  // namespace detfuse
