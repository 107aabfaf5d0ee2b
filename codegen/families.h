// What the tables of both back ends share.
#pragma once

#include "passes/analysis/target.h"

namespace detfuse {

inline constexpr std::string_view kPointwise = "pointwise", kLayout = "layout",
                                  kConvGeneral = "conv_general";

// For `Family::computes`.
inline auto Is(OpId id) {
  return [id](const Nodes& nodes) { return nodes[0]->is(id); };
}
/// Of floats.
inline bool IsConv(const Nodes& nodes) {
  return nodes[0]->has(kConvolves) && !nodes[0]->is(op::kIntegerConv);
}
/// One channel and one filter in each group.
bool IsByChannel(const Node& conv);
bool IsDepthwise(const Nodes& nodes);
inline bool IsDenseConv(const Nodes& nodes) { return IsConv(nodes) && !IsDepthwise(nodes); }

/// Whether a conv's filter has a fixed shape, of a size that a kernel can count through. A matrix
/// product, which has one tap and one group, may have any depth.
Decision CheckFilterShape(const Node& conv, bool any_filter_count = false);
/// Whether all of a RoIAlign's maps are of one type.
Decision CheckMapTypes(const Node& roi);

inline int64_t CountTiles(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

/// The least multiple of `unit` that covers `count` in as few tiles as `most` does.
inline int64_t EvenTile(int64_t count, int64_t most, int64_t unit) {
  return CountTiles(CountTiles(count, CountTiles(count, most)), unit) * unit;
}

/// The strides of an access whose lanes, if it has any, run along `axis`.
inline Shape StridesAlong(const Access& access, int axis) {
  Shape strides = access.view.strides;
  if (access.lanes > 1) strides[axis] = 1;
  return strides;
}

/// A copy of `family` for each of these ops, which is named after it.
void AddForEach(std::vector<Family>& table, std::initializer_list<OpId> ops, Family family);
// These add the families of other anchors. `arch` is a plan's.
void AddSelectionFamilies(std::vector<Family>& table, int arch);
void AddMaskFamilies(std::vector<Family>& table, int arch);
/// Those, the families of stages without an anchor, and the hand-written RoIAlign. `arch` is a
/// plan's.
void AddLastRows(std::vector<Family>& table, const decltype(Family::emit)& elementwise, int arch);

/// The hand-written RoIAlign, as a fused one's `fallback`.
inline constexpr std::string_view kHandWrittenRoiAlign = "roi_align_handwritten";

}  // namespace detfuse
