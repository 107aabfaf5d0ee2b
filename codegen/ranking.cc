#include "codegen/ranking.h"

#include "ir/text.h"
#include "passes/analysis/sections.h"

namespace detfuse {
namespace {

std::string ShapeKey(const Nodes& nodes) {
  const Node& conv = Sections(nodes).lead();
  const std::string ops = Join(nodes, " ", [&](const Node* node) {
    if (node != &conv) return node->op->name;
    const Type &map = conv.data().type, &filter = conv.operands[1]->type;
    return Cat(conv.op->name, "(", map.dtype, Bracketed(map.shape), ",", Bracketed(filter.shape),
               ")", PrintAttributes(conv));
  });
  return Cat(ops, " -> ", nodes.back()->type.dtype, " ", nodes.back()->type.layout);
}

}  // namespace

Bindings TypicalSizes(const std::vector<Port>& inputs) {
  constexpr int64_t kImageSide = 800, kMapSide = 100, kRois = 300, kLargestRoiMap = 32;
  Bindings sizes;
  for (const Port& port : inputs) {
    const Shape& shape = port.type.shape;
    const auto extent = [&](int axis) { return shape[axis].constant().value_or(kMaxExtent); };
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t size = kRois;
      if (shape.size() == 4 && axis == 0 && extent(2) > kLargestRoiMap) size = 1;
      if (shape.size() == 4 && axis >= 2) size = extent(1) <= 4 ? kImageSide : kMapSide;
      if (const auto symbol = shape[axis].symbol()) sizes.try_emplace(*symbol, size);
    }
  }
  return sizes;
}

Ranking::Ranking(Stages stages, Lowering& lowering, bool guarded, const CandidateOptions& options)
    : builder(std::make_unique<VariantBuilder>(stages, lowering, guarded)),
      candidates(builder->Propose(refusals)) {
  if (candidates.empty()) return;
  shape = Join(stages, " | ", ShapeKey);
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  const auto known = options.tuned.find(shape);
  if (known == options.tuned.end()) return;
  const auto choice = std::ranges::find(candidates, known->second.kernel, &Candidate::name);
  if (choice == candidates.end()) return;
  std::rotate(candidates.begin(), choice, choice + 1);
  measured = known->second.microseconds;
}

const Candidate* Ranking::BestProven() const {
  const auto best = std::ranges::find(candidates, false, &Candidate::unproven);
  return best == candidates.end() ? nullptr : &*best;
}

std::vector<const Candidate*> Ranking::Shortlist(int count) const {
  std::vector<const Candidate*> list;
  for (const bool unproven : {true, false}) {
    int64_t room = count == 0 ? std::ssize(candidates) : count;
    for (const Candidate& candidate : candidates) {
      if (candidate.unproven == unproven && room-- > 0) list.push_back(&candidate);
    }
  }
  return list;
}

StatusOr<Ranking> RankChain(Stages stages, Lowering& lowering, const CandidateOptions& options) {
  const Target& target = lowering.context.target;
  const Decision flows = CheckChain(stages, lowering.storage, target);
  if (!flows) return InvalidArgumentError(flows.reason());
  Ranking ranking(stages, lowering, true, options);
  if (ranking.candidates.empty())
    return InvalidArgumentError(target.name, " has no one kernel for them");
  return ranking;
}

bool ChainPays(const CandidateOptions& options, const Bindings& typical, Stages stages,
               Storage& storage, PassContext& context) {
  const Toolchain any;
  Lowering lowering{any, context, storage, typical};
  const StatusOr<Ranking> all =
      RankChain(options.all_candidates ? stages.last(2) : stages, lowering, options);
  if (!all.ok() || options.all_candidates) return all.ok();
  const Ranking before(stages.first(stages.size() - 1), lowering, true, options),
      last(stages.last(1), lowering, true, options);
  if (before.candidates.empty() || last.candidates.empty()) return false;
  // What was measured outranks what was not.
  const bool timed = all->measured || before.measured || last.measured;
  const auto time = [&](const Ranking& ranking) {
    return timed ? ranking.measured.value_or(1e12) : ranking.candidates[0].microseconds;
  };
  return (all->measured || !timed) && time(*all) < time(before) + time(last);
}

}  // namespace detfuse
