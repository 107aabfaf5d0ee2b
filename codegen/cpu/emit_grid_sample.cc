// The steps are those of ops/device/grid_taps.cuh, so the two agree on every tie.
#include "codegen/cpu/indexing.h"
#include "codegen/cpu/items.h"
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

constexpr int64_t kPoints = 64;  // Of a work item.
constexpr int64_t kOutside = INT64_MIN;

// One tap of each of a work item's points: its offset in the map, or `kOutside`, and its weight.
struct Column {
  Value offsets, weights;
};

// Works them out a vector of points at a time.
std::vector<Column> WeighPoints(Code& code, const Memory& map, const Value& xs, const Value& ys,
                                const Value& count) {
  const Shape& extents = code.schedule.map().view.shape;
  std::vector<Column> columns;
  code.For(0, count, code.lanes, [&](const Value& slot) {
    const auto across = TapsAt(code, Load(xs + slot, code.lanes), extents[3]);
    for (const Tap& y : TapsAt(code, Load(ys + slot, code.lanes), extents[2])) {
      for (const Tap& x : across) {
        columns.push_back({code.Array("i64", kPoints), code.Array("float", kPoints)});
        const Value offset = y.pixel * map.strides[2] + x.pixel * map.strides[3];
        // On a map of one pixel the offset folds to a scalar.
        Store(columns.back().offsets + slot,
              Select(y.inside & x.inside, code.Typed(offset, "i64", code.lanes), kOutside));
        Store(columns.back().weights + slot, code.Typed(y.weight * x.weight, "float", code.lanes));
      }
    }
  });
  return columns;
}

}  // namespace

void EmitGridSample(Code& code) {
  constexpr int64_t kMaxWidth = 128;
  const Schedule& schedule = code.schedule;
  const Shape& shape = schedule.shape();
  const int64_t width =
      std::min(RoundUp(shape[1], code.lanes).constant().value_or(kMaxWidth), kMaxWidth);
  const Chunk channels = code.TakeChunk(1, shape[1], width);
  const std::vector<Chunk> chunks = TakeChunks(code, shape, {3, 2}, kPoints);
  const Chunk &row = chunks[0], &rows = chunks[1];
  const Values start = {code.TakeComponent(shape[0]), channels.start, rows.start, row.start};
  const Memory map = code.MemoryOf(schedule.map(), 1),
               grid = code.MemoryOf(schedule.anchor_loads[1], 3);

  const Value xs = code.Scratch(kPoints), ys = code.Scratch(kPoints);
  code.For(rows.count, [&](const Value& j) {
    code.For(row.count, [&](const Value& i) {
      for (const int k : {0, 1}) {
        Store((k == 0 ? xs : ys) + (j * row.count + i),
              ReadOne(grid, {start[0], start[2] + j, start[3] + i, k}));
      }
    });
  });
  const std::vector<Column> columns = WeighPoints(code, map, xs, ys, rows.count * row.count);

  const Results results(code, kPoints, width);
  code.For(rows.count, [&](const Value& j) {
    const Region region{Moved(start, 2, j), channels, row};
    code.For(row.count, [&](const Value& i) {
      const Value point = j * row.count + i;
      const Values offsets =
          ListOf(columns, [&](const Column& c) { return Load(c.offsets + point); });
      const Values weights =
          ListOf(columns, [&](const Column& c) { return Load(c.weights + point); });
      code.ForEachRun(channels, [&](const Value& c, const Value& mask) {
        Value sum = code.Splat(0);
        for (size_t tap = 0; tap < columns.size(); ++tap) {
          const Value value =
              code.Read({map.base + offsets[tap], map.dtype, map.strides},
                        {{start[0], start[1] + c, 0, 0}, 1, mask}, offsets[tap] != kOutside);
          sum = MulAdd(weights[tap], value, sum);
        }
        results.Put({Moved(Moved(region.at, 3, i), 1, c), 1, mask}, i, c, sum);
      });
    });
    results.Flush(region, 0);
  });
}

}  // namespace detfuse::cpu
