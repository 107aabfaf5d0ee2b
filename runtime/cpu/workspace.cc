#include "runtime/cpu/workspace.h"

namespace detfuse {

// From the largest down, each takes the lowest place that is free for all its life. That is
// quadratic, so the small ones of a large plan keep their slots.
Workspace PackWorkspace(const Plan& plan, const std::vector<Lifetime>& lifetimes,
                        const BoundPlan& bound) {
  constexpr size_t kMostPacked = 256;
  Ints largest = AllAxes(plan.buffers.size());
  std::ranges::stable_sort(largest, std::greater(),
                           [&](int64_t buffer) { return bound.buffer_bytes[buffer]; });
  largest.resize(std::min(largest.size(), kMostPacked));
  BoundPlan rest{.buffer_bytes = bound.buffer_bytes};
  for (const int64_t buffer : largest) rest.buffer_bytes[buffer] = 0;
  Workspace packed = LayOutWorkspace(plan, rest);

  struct Place {
    int64_t begin, end;
    Lifetime life;
  };
  std::vector<Place> places;  // From the lowest.
  const int64_t floor = packed.bytes;
  for (const int64_t buffer : largest) {
    const int64_t bytes = *RoundUp(bound.buffer_bytes[buffer], kBufferAlignment).constant();
    const Lifetime life = lifetimes[buffer];
    int64_t begin = floor;
    for (const Place& place : places) {
      if (place.life.last < life.first || life.last < place.life.first) continue;
      if (place.begin - begin >= bytes) break;
      begin = std::max(begin, place.end);
    }
    const int64_t end = SaturatingAdd(begin, bytes);
    places.insert(std::ranges::upper_bound(places, begin, {}, &Place::begin), {begin, end, life});
    packed.offsets[buffer] = begin;
    packed.bytes = std::max(packed.bytes, end);
  }
  return std::ranges::min(packed, LayOutWorkspace(plan, bound), {}, &Workspace::bytes);
}

}  // namespace detfuse
