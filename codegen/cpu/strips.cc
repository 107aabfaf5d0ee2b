#include "codegen/cpu/strips.h"

#include "codegen/cpu/row_conv.h"

namespace detfuse::cpu {
namespace {

// In floats. Rings and weights must fit a second-level cache of 512 KiB together, with room for
// the maps that stream through it.
constexpr int64_t kRingFloats = 24 << 10, kMostRingFloats = 64 << 10, kMostWeights = 64 << 10;
// A narrower strip leaves too many passes short, and windows make it compute too much again.
constexpr int64_t kFewestColumns = 32, kMostColumns = 256;

int64_t Weights(const Node& conv) { return *Product(conv.operands[1]->type.shape).constant(); }
int64_t Phases(const Node& conv) {
  return conv.is(op::kConvTranspose) ? conv.get(attr::kStrides)[1] : 1;
}
bool IsPointwise(const Node& conv) {
  const Shape& filter = conv.operands[1]->type.shape;
  return filter[2] == 1 && filter[3] == 1;
}

// Whether a dense conv can run in strips at all. Each row reads all the weights again.
bool FitsStrips(const Node& conv, const Cpu& cpu) {
  constexpr int64_t kMostTaps = 128, kNarrowest = 14;
  if (!conv.is(op::kConv, op::kConvTranspose)) return false;
  const Node& filter = *conv.operands[1];
  if (!filter.is(OpKind::kConstant) || !IsFloat(filter.type.dtype) ||
      conv.get(attr::kGroups) != 1 || IsByChannel(conv) || !conv.data().type.shape[1].constant())
    return false;
  const Ints& shape = filter.value.shape;
  return Weights(conv) > 0 && Weights(conv) <= kMostWeights && shape[2] * shape[3] <= kMostTaps &&
         Phases(conv) <= kFewestColumns &&
         conv.type.shape[3].constant().value_or(kMaxExtent) >= kNarrowest * Phases(conv) &&
         RingLayout(conv, cpu, kFewestColumns, false).floats() <= kMostRingFloats;
}

// Whether the ring of a first stage keeps the order of its NCHW map.
bool IsPlanar(const Schedule& stage) {
  return !IsByChannel(*stage.anchor) && stage.map().second_lanes > 1 &&
         stage.prologue.nodes.empty();
}

Strips LayOut(std::span<const Schedule> stages, const Cpu& cpu, int64_t columns) {
  Strips strips{Ints(stages.size()), {stages.size(), std::nullopt}};
  for (int i = stages.size() - 1; i >= 0; --i) {
    const Schedule& stage = stages[i];
    const Node& conv = *stage.anchor;
    strips.columns[i] = columns;
    if (i == 0 && ReadsInPlace(stage)) break;
    const bool planar = i == 0 && IsPlanar(stage);
    strips.floats =
        SaturatingAdd(strips.floats, strips.rings[i].emplace(conv, cpu, columns, planar).floats());
    columns = std::min(MostReach(conv, 1, columns),
                       conv.data().type.shape[3].constant().value_or(kMaxExtent));
  }
  return strips;
}

}  // namespace

bool SuitsStrips(const Node& conv, const Cpu& cpu) {
  // A packed 1x1 conv needs no copy, and wastes little unless it has few channels or filters.
  constexpr int64_t kMany = 64;
  if (!FitsStrips(conv, cpu) || Weights(conv) > kMostStripWeights) return false;
  const Ints& filter = conv.operands[1]->value.shape;
  return !IsPointwise(conv) || std::min(filter[0], filter[1]) < kMany;
}

Strips PlanStrips(std::span<const Schedule> stages, const Cpu& cpu) {
  constexpr int64_t kItemProducts = 1 << 19, kMostBand = 16;
  const Node& last = *stages.back().anchor;
  const int64_t pass =
      TilingOf(last, cpu, stages.size() == 1 && IsPlanar(stages[0])).rows * Phases(last);
  const int64_t width = std::max<int64_t>(last.type.shape[3].constant().value_or(kMaxExtent), 1);
  int64_t passes = CountTiles(std::min(width, kMostColumns), pass);
  while ((passes - 1) * pass >= kFewestColumns &&
         LayOut(stages, cpu, passes * pass).floats > kRingFloats)
    --passes;
  Strips strips = LayOut(stages, cpu, passes * pass);
  if (stages.size() == 1 && IsByChannel(last) && strips.floats > kMostRingFloats)
    strips.rings[0].reset();  // Its prologue is then computed under each tap.
  strips.pass = pass;
  int64_t products = 1;  // In a row. Moving a pixel's channel costs about as much as 16.
  for (size_t i = 0; i < stages.size(); ++i) {
    const Node& conv = *stages[i].anchor;
    products += strips.columns[i] * (Weights(conv) + 16 * *conv.type.shape[1].constant());
  }
  strips.band = std::clamp<int64_t>(kItemProducts / products, 1, kMostBand);
  return strips;
}

bool ChainPays(std::span<const Schedule> stages, const Cpu& cpu) {
  constexpr size_t kMostStages = 5, kMostOps = 16;
  constexpr int64_t kFewestPixels = 14 * 14;
  if (stages.size() > kMostStages) return false;
  int64_t weights = 0;
  for (const Schedule& stage : stages) {
    const Node& conv = *stage.anchor;
    const Shape& shape = conv.type.shape;
    if (stage.family->has(kPacksFilter) && !FitsStrips(conv, cpu)) return false;
    if ((shape[2] * shape[3]).constant().value_or(kFewestPixels) < kFewestPixels) return false;
    weights += Weights(conv);
    if (&stage == &stages.back()) break;
    // Neighbouring strips and bands both compute what lies between them, so none of it is stored.
    const Node& next = *(&stage)[1].anchor;
    if (!stage.branches.empty() || !stage.body.stores.empty() ||
        stage.body.nodes.back() != &next.data() || stage.body.nodes.size() > kMostOps ||
        next.data().type.shape != shape)
      return false;
    // A chain is best cut at a narrow map.
    if (!IsByChannel(conv) && !IsByChannel(next) && IsPointwise(conv) &&
        *shape[1].constant() < *conv.operands[1]->type.shape[1].constant())
      return false;
  }
  if (weights > kMostWeights) return false;
  const Strips strips = PlanStrips(stages, cpu);
  if (strips.floats > kMostRingFloats) return false;
  // The columns that the first stage computes, were there no overlap.
  double needed = strips.columns.back();
  for (const Schedule& stage : stages.subspan(1)) {
    const double stride = stage.anchor->get(attr::kStrides)[1];
    needed *= stage.anchor->is(op::kConvTranspose) ? 1 / stride : stride;
  }
  constexpr double kMostOverlap = 1.15;
  return strips.columns[0] <= needed * kMostOverlap;
}

}  // namespace detfuse::cpu
