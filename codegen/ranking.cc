#include "codegen/ranking.h"

#include "ir/text.h"
#include "passes/analysis/sections.h"

namespace detfuse {
namespace {

std::string ShapeKey(const Nodes& nodes) {
  const Node& anchor = Sections(nodes).lead();
  const std::string ops = Join(nodes, " ", [&](const Node* node) {
    if (node != &anchor) return node->op->name;
    const Type& map = anchor.data().type;
    return Cat(anchor.op->name, "(", map.dtype, Bracketed(map.shape),
               anchor.has(kConvolves) ? Cat(",", Bracketed(anchor.operands[1]->type.shape)) : "",
               ")", PrintAttributes(anchor));
  });
  return Cat(ops, " -> ", nodes.back()->type.dtype, " ", nodes.back()->type.layout);
}

}  // namespace

Bindings TypicalSizes(const Graph& graph, Bindings sizes) {
  constexpr int64_t kImageSide = 800, kMapSide = 100, kRois = 300, kLargestRoiMap = 32;
  for (const Port& port : graph.InputPorts()) {
    const Shape& shape = port.type.shape;
    const auto extent = [&](int axis) { return shape[axis].constant().value_or(kMaxExtent); };
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t size = kRois;
      if (shape.size() == 4 && axis == 0 && extent(2) > kLargestRoiMap) size = 1;
      if (shape.size() == 4 && axis >= 2) size = extent(1) <= 4 ? kImageSide : kMapSide;
      if (const auto symbol = shape[axis].symbol()) sizes.try_emplace(*symbol, size);
    }
  }
  for (const auto& [symbol, value] : graph.definitions)
    sizes.emplace(symbol, value.Range(sizes, {}).most);
  for (const auto& [symbol, range] : RangesOf(graph.Counts(), sizes)) sizes[symbol] = range.most;
  return sizes;
}

Ranking::Ranking(Stages stages, Lowering& lowering, bool guarded)
    : builder(std::make_unique<VariantBuilder>(stages, lowering, guarded)),
      candidates(builder->Propose(refusals)) {
  if (candidates.empty()) {
    candidates.emplace_back();
    return;
  }
  shape = Join(stages, " | ", ShapeKey);
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  const auto known = lowering.options.tuned.find(shape);
  if (known == lowering.options.tuned.end()) return;
  const auto choice = std::ranges::find(candidates, known->second.kernel, &Candidate::name);
  if (choice == candidates.end()) return;
  std::rotate(candidates.begin(), choice, choice + 1);
  measured = known->second.microseconds;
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

StatusOr<Ranking> RankChain(Stages stages, Lowering& lowering) {
  const Target& target = lowering.context.target;
  const Decision flows = CheckChain(stages, lowering.storage, target);
  if (!flows) return InvalidArgumentError(flows.reason());
  Ranking ranking(stages, lowering, true);
  if (!ranking.has_choice())
    return InvalidArgumentError(target.name, " has no one kernel for them");
  return ranking;
}

bool ChainPays(const CandidateOptions& options, const Bindings& typical, Stages stages,
               Storage& storage, PassContext& context) {
  const Toolchain any;
  Lowering lowering{any, options, context, storage, typical};
  if (options.all_candidates) {
    for (size_t count = 2; count <= stages.size(); ++count) {
      if (RankChain(stages.last(count), lowering).ok()) return true;
    }
    return false;
  }
  const StatusOr<Ranking> all = RankChain(stages, lowering);
  if (!all.ok()) return false;
  const Ranking before(stages.first(stages.size() - 1), lowering, true),
      last(stages.last(1), lowering, true);
  // A target that has no times for single stages proposes only the chains that pay.
  if (!before.has_choice() || !last.has_choice()) return !last.has_choice();
  // What was measured outranks what was not.
  const bool timed = all->measured || before.measured || last.measured;
  const auto time = [&](const Ranking& ranking) {
    return timed ? ranking.measured.value_or(1e12) : ranking.candidates[0].microseconds;
  };
  return (all->measured || !timed) && time(*all) < time(before) + time(last);
}

}  // namespace detfuse
