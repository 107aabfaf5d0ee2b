#include "codegen/cpu/winograd_filter.h"

#include <cstring>

#include "base/parallel.h"
#include "codegen/cpu/tile_check.h"

namespace detfuse::cpu {
namespace {

// A few filters at a time, since their rows may all fall in one set of the cache.
void PackPanel(const Tensor& filter, int64_t first, int64_t width, float* to) {
  constexpr int64_t kFew = 4;
  const int64_t depth = filter.size() / filter.shape[0];
  std::vector<float> rows(kFew * depth);
  for (int64_t k = 0; k < width; k += kFew) {
    Tensor few = filter;
    few.shape[0] = std::clamp<int64_t>(filter.shape[0] - first - k, 0, kFew);
    std::fill(rows.begin() + few.shape[0] * depth, rows.end(), 0);
    if (few.shape[0] > 0) {
      few.data += (first + k) * filter.strides[0] * SizeOf(filter.dtype);
      CopyElements(few, {DType::kF32, few.shape, StridesOf(few.shape),
                         reinterpret_cast<std::byte*>(rows.data())});
    }
    const float* row = rows.data();
    for (int64_t i = 0; i < depth; ++i) {
      const float step[kFew] = {row[i], row[depth + i], row[2 * depth + i], row[3 * depth + i]};
      std::memcpy(to + i * width + k, step, sizeof(step));
    }
  }
}

// The taps that make up one transformed weight, and their factors.
using Terms = std::vector<std::pair<int, float>>;

Terms TermsOf(const WinogradTile& tile, int i, int j) {
  const std::vector<double> down = WeighTaps(tile[0], i), across = WeighTaps(tile[1], j);
  Terms terms;
  for (int tap = 0; tap < tile[0].taps * tile[1].taps; ++tap) {
    if (const double factor = down[tap / tile[1].taps] * across[tap % tile[1].taps]; factor != 0)
      terms.emplace_back(tap, factor);
  }
  return terms;
}

// By point, and then by phase.
std::vector<Terms> AllTerms(const WinogradTile& tile) {
  const WinogradAxis y = tile[0], x = tile[1];
  std::vector<Terms> all;
  for (int top = 0; top < y.pixels(); top += y.stride) {
    for (int j = 0; j < x.pixels(); ++j) {
      for (int i = top; i < std::min(top + y.stride, y.pixels()); ++i)
        all.push_back(TermsOf(tile, i, j));
    }
  }
  return all;
}

// `width` is a multiple of `4 * kVectors`.
template <int kVectors>
void Combine(const Terms& terms, const float* taps, int64_t width, float* to) {
  using Vector [[gnu::vector_size(4 * sizeof(float))]] = float;
  for (int64_t k = 0; k < width; k += 4 * kVectors) {
    Vector sums[kVectors] = {}, weights;
    for (const auto& [tap, factor] : terms) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        std::memcpy(&weights, taps + tap * width + k + 4 * i, sizeof(weights));
        sums[i] += factor * weights;
      }
    }
    std::memcpy(to + k, sums, sizeof(sums));
  }
}

}  // namespace

int64_t WinogradFilter::Floats(int64_t planes) const {
  return CountTiles(filter.shape[0], width) * width * filter.shape[1] * planes;
}

void WinogradFilter::Write(std::byte* to, int threads) const {
  auto* floats = reinterpret_cast<float*>(to);
  const int64_t channels = filter.shape[1], panels = CountTiles(filter.shape[0], width);
  const int64_t step = width * tile[0].taps * tile[1].taps;
  const std::vector<Terms> all = stored ? AllTerms(tile) : std::vector<Terms>();
  const auto combine = width % 16 == 0 ? Combine<4> : Combine<1>;
  ParallelFor(panels, threads, [&](int64_t panel) {
    float* plain = floats + panel * channels * step;
    PackPanel(filter, panel * width, width, plain);
    float* next = floats + transformed() + panel * channels * std::ssize(all) * width;
    for (int64_t first = 0; first < channels; first += slice) {
      for (const Terms& terms : all) {
        for (int64_t c = first; c < std::min(first + slice, channels); ++c, next += width)
          combine(terms, plain + c * step, width, next);
      }
    }
  });
  ScaleChannels(floats, panels, channels, step, floats + scales());
  std::fill_n(floats + zeros(), channels, 0);
}

}  // namespace detfuse::cpu
