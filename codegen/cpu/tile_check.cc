#include "codegen/cpu/tile_check.h"

#include <bit>
#include <cmath>
#include <numeric>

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
  // Magnitudes are ordered as their bits are, and integers vectorise.
  std::vector<int32_t> largest(channels * width);
  for (int64_t plane = 0; plane < planes; ++plane) {
    for (int32_t& bits : largest)
      bits = std::max(bits, std::bit_cast<int32_t>(std::abs(*filter++)));
  }
  for (int64_t c = 0; c < channels; ++c) {
    const auto first = largest.begin() + c * width;
    scales[c] = std::bit_cast<float>(*std::max_element(first, first + width));
  }
  const float top = *std::max_element(scales, scales + channels);
  for (int64_t c = 0; c < channels; ++c)
    scales[c] = std::max(kSmallestScale, top > 0 ? scales[c] / top * kLargestScale : 0);
}

Value TileCheck::Passes(const Value& t, const Reader& read, const Value& rows,
                        const Value& columns) const {
  const WinogradAxis y = tile[0], x = tile[1];
  const Value corner = energies + t * x.outputs;
  // The tile before this one has measured the columns that they share.
  code.For(Select(t == 0, 0, x.taps - 1), x.points(), 1, [&](const Value& j) {
    const Value to = corner + j;
    const std::vector<Variable> sums = Variables(y.points(), code.Splat(0));
    code.ForEachRun({1, channels}, [&](const Value& c, const Value& mask) {
      const Value scale = Load(scales + c, code.lanes, mask);
      for (int i = 0; i < y.points(); ++i) {
        const Value scaled = read(i, j, c, mask) * scale;
        sums[i].Set(MulAdd(scaled, scaled, *sums[i]));
      }
    });
    for (int i = 0; i < y.points(); ++i) Store(to + i * pitch, Reduce("fadd", *sums[i]));
  });

  std::vector<Values> pixels(y.points());
  Values totals;
  Value peak = code.Typed(0, "float");
  for (int i = 0; i < y.points(); ++i) {
    for (int j = 0; j < x.points(); ++j) pixels[i].push_back(Load(corner + (i * pitch + j)));
    totals.push_back(Sum(pixels[i]));
    // An outlier that every window holds must not drown a result whose weight for it is small.
    for (int j = x.outputs - 1; j < x.taps && i >= y.outputs - 1 && i < y.taps; ++j)
      peak = Select(peak < pixels[i][j], pixels[i][j], peak);
  }
  const Value total = Sum(totals),
              needed = total * (y.taps * x.taps / (kMostUnevenness * y.points() * x.points()));
  Value passes = (total > kLeastEnergy) & (total < INFINITY) & (total - peak >= needed);
  for (int j = 0; j < x.outputs; ++j) {
    const Values lines =
        ListOf(pixels, [&](auto& row) { return Sum({&row[j], &row[j] + x.taps}); });
    for (int i = 0; i < y.outputs; ++i) {
      const Value window = Sum({&lines[i], &lines[i] + y.taps});
      passes = passes & ((window >= needed) | (rows <= i) | (columns <= j));
    }
  }
  return passes;
}

}  // namespace detfuse::cpu
