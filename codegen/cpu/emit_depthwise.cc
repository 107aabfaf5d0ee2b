// Depthwise conv. A few neighbouring pixels share each load of the map and of the filter.
#include <map>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/results.h"
#include "codegen/cpu/taps.h"

namespace detfuse::cpu {
namespace {

// For `count` pixels from the run's on.
Values Convolve(Code& code, const Run& run, int count) {
  const Window window = WindowOf(*code.schedule.anchor);
  const Slide y(code, window[0]), x(code, window[1]);
  const Memory filter = code.MemoryOf(code.schedule.anchor_loads[1], 0);
  const Values& at = run.at;
  constexpr int64_t kMaxFetched = 2;
  const std::vector<Variable> sums = Variables(count, code.Splat(0));
  // The rows that are new to this row of results, for the next pixels.
  const Memory map = code.MemoryOf(code.schedule.map(), 1);
  for (int r = 1; r <= std::min({y.stride, *y.taps.known, kMaxFetched}); ++r) {
    for (int i = 0; i < count * std::min(x.stride, kMaxFetched); ++i)
      Prefetch(AddressOf(
          map, {at[0], at[1], y.At(at[2], y.taps - r), x.At(at[3] + count, x.taps - 1) + i}));
  }
  code.For(y.taps, [&](const Value& r) {
    const Value row = y.At(at[2], r), left = x.At(at[3], 0), inside = y.Inside(row);
    // The pixels and weights that read each column, by its distance from `left`.
    std::map<int64_t, std::vector<std::pair<int, Value>>> readers;
    for (int s = 0; s < *x.taps.known; ++s) {
      const Value weight = code.Read(filter, {{at[1], 0, r, s}, 0, run.mask});
      for (int i = 0; i < count; ++i)
        readers[i * x.stride + s * window[1].dilation].emplace_back(i, weight);
    }
    for (const auto& [distance, pixels] : readers) {
      const Value column = left + distance;
      const Value value = ReadMap(code, {{at[0], at[1], row, column}, 1, run.mask},
                                  inside & (column >= 0) & (column < x.in));
      for (const auto& [i, weight] : pixels) sums[i].Set(MulAdd(value, weight, *sums[i]));
    }
  });
  return ListOf(sums, &Variable::operator*);
}

}  // namespace

void EmitDepthwise(Code& code) {
  constexpr int64_t kMaxPixels = 8, kMaxChannels = 1024, kItemSize = 8192;
  const Shape& shape = code.schedule.shape();
  const int64_t columns = std::max<int64_t>(shape[3].constant().value_or(kMaxPixels), 1);
  const int pixels = EvenTile(columns, kMaxPixels, 1);
  const int64_t width = std::min(*RoundUp(shape[1], code.lanes).constant(), kMaxChannels);
  const int64_t length = *RoundUp(kItemSize / width, pixels).constant();

  const Region region = TakeRegion(code, shape, 1, width, 3, length);
  const Results results(code, length, width);
  code.For(0, region.second.count, pixels, [&](const Value& slot) {
    code.ForEachRun(region.first, [&](const Value& c, const Value& mask) {
      const Values at = Moved(Moved(region.at, 1, c), 3, slot);
      const Values sums = Convolve(code, {at, 1, mask}, pixels);
      for (int i = 0; i < pixels; ++i) {
        code.If(shape[3].IsKnownMultipleOf(pixels) ? true : slot + i < region.second.count,
                [&] { results.Put({Moved(at, 3, i), 1, mask}, slot + i, c, sums[i]); });
      }
    });
  });
  results.Flush(region, 0);
}

}  // namespace detfuse::cpu
