#include "codegen/cpu/tile_check.h"

#include <cmath>
#include <numeric>

#include "codegen/cpu/math.h"

namespace detfuse::cpu {
namespace {

// With these scales a square overflows, and fails its tile, long before a transform could.
constexpr float kLargestScale = 0x1p20f, kSmallestScale = 0x1p-4f;
// Below this, the squares of a window that would pass may have underflowed.
constexpr double kLeastEnergy = 0x1p-100;
// How many times less than an even share of its tile's energy a window may have. Its results then
// err at most 4 times as much as on even data, and under 1 in 1,000 tiles of trained detectors
// fail.
constexpr double kMostUnevenness = 16;

Value Sum(const Values& terms) { return std::accumulate(terms.begin() + 1, terms.end(), terms[0]); }

}  // namespace

void ScaleChannels(const float* filter, int64_t planes, int64_t channels, int64_t width,
                   float* scales) {
  constexpr int kLanes = 4;
  std::fill_n(scales, channels, 0);
  for (int64_t row = 0; row < planes * channels; ++row, filter += width) {
    // In lanes of a fixed number, which the compiler vectorises.
    float largest[kLanes] = {scales[row % channels]};
    for (int64_t i = 0; i < width; i += kLanes) {
      for (int l = 0; l < kLanes; ++l) largest[l] = std::max(largest[l], std::abs(filter[i + l]));
    }
    scales[row % channels] = std::ranges::max(largest);
  }
  const float top = *std::max_element(scales, scales + channels);
  for (int64_t c = 0; c < channels; ++c)
    scales[c] = std::max(kSmallestScale, top > 0 ? scales[c] / top * kLargestScale : 0);
}

Value TileCheck::Passes(const Value& t, const Reader& read, const Value& rows,
                        const Value& columns) const {
  const WinogradAxis y = tile[0], x = tile[1];
  const int step = x.outputs * x.stride, part = std::min(height, code.lanes);
  const Value corner = energies + t * (std::min(step, x.pixels()) * height);
  // The tile before this one has measured the columns that they share.
  code.For(Select(t == 0, 0, std::max(x.pixels() - step, 0)), x.pixels(), 1, [&](const Value& j) {
    const std::vector<Variable> sums = Variables(y.pixels(), code.Splat(0));
    code.ForEachRun({1, channels}, [&](const Value& c, const Value& mask) {
      const Value scale = Load(scales + c, code.lanes, mask);
      for (int i = 0; i < y.pixels(); ++i) {
        const Value scaled = read(i, j, c, mask) * scale;
        sums[i].Set(MulAdd(scaled, scaled, *sums[i]));
      }
    });
    Values parts = AddNeighbours(ListOf(sums, &Variable::operator*), code.lanes);
    parts.resize(height / part, code.Splat(0));
    for (size_t i = 0; i < parts.size(); ++i)
      Store(corner + (j * height + i * part), Shuffle(parts[i], 0, part, std::identity()));
  });

  Values pixels;  // By columns.
  Value peak = code.Typed(0, "float");
  for (int j = 0; j < x.pixels(); ++j) {
    pixels.push_back(Load(corner + j * height, height));
    // An outlier that every window holds must not drown a result whose weight for it is small.
    for (int i = y.pixels() - y.taps; i < y.taps && j >= x.pixels() - x.taps && j < x.taps; ++i) {
      const Value pixel = Load(corner + (j * height + i));
      peak = Select(peak < pixel, pixel, peak);
    }
  }
  const Value total = Reduce("fadd", Sum(pixels)),
              needed = total * (y.taps * x.taps / (kMostUnevenness * y.pixels() * x.pixels()));
  Value least = code.Typed(INFINITY, "float", height);  // For each row of windows.
  for (int j = 0; j < x.outputs; ++j) {
    const auto first = pixels.begin() + j * x.stride;
    const Value lines = Sum({first, first + x.taps});
    Values taps;
    for (int tap = 0; tap < y.taps; ++tap) {
      taps.push_back(Shuffle(lines, lines, height,
                             [&](int i) { return std::min(i, y.outputs - 1) * y.stride + tap; }));
    }
    const Value windows = Sum(taps);
    least = Select(j < columns, Select(windows < least, windows, least), least);
  }
  const Value exists = code.Iota("i32", height) < Cast("trunc", Min(rows, height), "i32");
  return (total > kLeastEnergy) & (total < INFINITY) & (total - peak >= needed) &
         (Reduce("or", exists & (least < needed)) == false);
}

}  // namespace detfuse::cpu
