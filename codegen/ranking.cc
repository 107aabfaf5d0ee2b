#include "codegen/ranking.h"

#include "ir/text.h"
#include "ops/ops.h"
#include "passes/analysis/sections.h"

namespace detfuse {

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

std::string ShapeKey(const Nodes& group) {
  const Node& conv = GroupParts(group).lead();
  if (!conv.has(kConvolves)) return "";
  const std::string ops = Join(group, " ", [&](const Node* node) {
    if (node != &conv) return node->op->name;
    const Type &map = conv.data().type, &filter = conv.operands[1]->type;
    return Cat(conv.op->name, "(", map.dtype, Bracketed(map.shape), ",", Bracketed(filter.shape),
               ")", PrintAttributes(conv));
  });
  return Cat(ops, " -> ", group.back()->type.dtype, " ", group.back()->type.layout);
}

Offer::Offer(std::unique_ptr<VariantBuilder> from, std::string key, const Bindings& typical,
             const TunedChoices& tuned)
    : builder(std::move(from)),
      shape(std::move(key)),
      candidates(builder->Propose(typical, refusals)) {
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  const auto known = tuned.find(shape);
  if (known == tuned.end()) return;
  const auto choice = std::ranges::find(candidates, known->second.kernel, &Candidate::name);
  if (choice == candidates.end()) return;
  std::rotate(candidates.begin(), choice, choice + 1);
  measured = known->second.microseconds;
}

const Candidate* Offer::BestProven() const {
  const auto best = std::ranges::find(candidates, false, &Candidate::unproven);
  return best == candidates.end() ? nullptr : &*best;
}

std::vector<const Candidate*> Offer::Shortlist(int count) const {
  std::vector<const Candidate*> list;
  for (const bool unproven : {true, false}) {
    int64_t room = count == 0 ? std::ssize(candidates) : count;
    for (const Candidate& candidate : candidates) {
      if (candidate.unproven == unproven && room-- > 0) list.push_back(&candidate);
    }
  }
  return list;
}

}  // namespace detfuse
