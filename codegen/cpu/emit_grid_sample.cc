// The steps are those of ops/device/grid_taps.cuh, so the two agree on every tie.
#include "codegen/cpu/indexing.h"
#include "codegen/cpu/results.h"

namespace detfuse::cpu {
namespace {

struct Tap {
  Value pixel, weight, inside;
};

Value Pad(const Node& node, const Value& pixel, const Value& size) {
  const GridPadding padding = node.get(attr::kGridPadding);
  if (padding == GridPadding::kZeros) return pixel;
  if (padding == GridPadding::kBorder) return Max(Min(pixel, size - 1), 0);
  const int aligned = node.get(attr::kAligned);
  const Value period = Max((size - aligned) * 2, 1), phase = (pixel % period + period) % period;
  return Select(phase < size, phase, period - phase - (1 - aligned));
}

Values WeightsAt(GridMode mode, const Value& d) {
  constexpr float kAlpha = grid::kCubicAlpha;
  const auto near = [](const Value& x) { return (x * (kAlpha + 2) - (kAlpha + 3)) * x * x + 1.0; };
  const auto far = [](const Value& x) { return (((x - 5.0) * x + 8.0) * x - 4.0) * kAlpha; };
  if (mode == GridMode::kNearest) return {d.function->Typed(1.0, "float")};
  if (mode == GridMode::kLinear) return {1.0 - d, d};
  return {far(d + 1.0), near(d), near(1.0 - d), far(2.0 - d)};
}

std::vector<Tap> TapsAt(Code& code, const Value& coordinate, const Dim& extent) {
  const Node& node = *code.schedule.anchor;
  const GridMode mode = node.get(attr::kGridMode);
  const bool aligned = node.get(attr::kAligned);
  const Value size = code.Size(extent);
  const Value scaled = (coordinate + 1.0) * ToFloat(code.Size(extent - aligned));
  const Value free = (aligned ? scaled : scaled - 1.0) * 0.5;
  const Value position =
      Select(free > -grid::kFarthest, Min(free, grid::kFarthest), -grid::kFarthest);
  const Value whole = Intrinsic(mode == GridMode::kNearest ? "rint" : "floor", position);
  const Value first = Cast("fptosi", whole, "i64") - int{mode == GridMode::kCubic};
  std::vector<Tap> taps;
  for (const Value& weight : WeightsAt(mode, position - whole)) {
    const Value pixel = Pad(node, first + taps.size(), size);
    taps.push_back({pixel, weight, (pixel >= 0) & (pixel < size)});
  }
  return taps;
}

}  // namespace

void EmitGridSample(Code& code) {
  constexpr int64_t kMaxWidth = 128, kPixels = 64;
  const Schedule& schedule = code.schedule;
  const Shape &shape = schedule.shape(), &extents = schedule.map().view.shape;
  const int64_t width =
      std::min(RoundUp(shape[1], code.lanes).constant().value_or(kMaxWidth), kMaxWidth);
  const Region region = TakeRegion(code, shape, 1, width, 3, kPixels);
  const Memory map = code.MemoryOf(schedule.map(), 1),
               points = code.MemoryOf(schedule.anchor_loads[1], 3);
  const Results results(code, kPixels, width);
  code.For(region.second.count, [&](const Value& slot) {
    const Values at = Moved(region.at, 3, slot);
    const auto across = TapsAt(code, ReadOne(points, {at[0], at[2], at[3], 0}), extents[3]);
    const auto down = TapsAt(code, ReadOne(points, {at[0], at[2], at[3], 1}), extents[2]);
    code.ForEachRun(region.first, [&](const Value& c, const Value& mask) {
      Value sum = code.Splat(0);
      for (const Tap& y : down) {
        for (const Tap& x : across) {
          const Run source{{at[0], at[1] + c, y.pixel, x.pixel}, 1, mask};
          sum = MulAdd(y.weight * x.weight, code.Read(map, source, y.inside & x.inside), sum);
        }
      }
      results.Put({Moved(at, 1, c), 1, mask}, slot, c, sum);
    });
  });
  results.Flush(region, 0);
}

}  // namespace detfuse::cpu
