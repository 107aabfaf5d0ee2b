#include "runtime/cpu/filter.h"

#include <cstring>
#include <numeric>

namespace detfuse::cpu {
namespace {

using Quad = float __attribute__((vector_size(16), aligned(4), may_alias));

// Four channels of four filters, whose channels are contiguous.
void CopySquare(const float* from, int64_t filter_stride, float* to, int64_t width) {
  const auto filter = [&](int k) -> Quad {
    return *reinterpret_cast<const Quad*>(from + k * filter_stride);
  };
  const Quad a = filter(0), b = filter(1), c = filter(2), d = filter(3);
  const auto put = [&](int channel, const Quad& upper, const Quad& lower) {
    *reinterpret_cast<Quad*>(to + channel * width) =
        __builtin_shufflevector(upper, lower, 0, 1, 4, 5);
    *reinterpret_cast<Quad*>(to + (channel + 1) * width) =
        __builtin_shufflevector(upper, lower, 2, 3, 6, 7);
  };
  put(0, __builtin_shufflevector(a, b, 0, 4, 1, 5), __builtin_shufflevector(c, d, 0, 4, 1, 5));
  put(2, __builtin_shufflevector(a, b, 2, 6, 3, 7), __builtin_shufflevector(c, d, 2, 6, 3, 7));
}

// A product of two computed tensors does this in every run, so it is worth vectors.
template <class T>
void CopyTap(const T* from, int64_t filter_stride, int64_t channel_stride, int64_t filters,
             int64_t channels, float* to, int64_t width) {
  constexpr int64_t kChannels = 128, kFilters = 8;
  if (std::is_same_v<T, float> && filter_stride == 1) {
    for (int64_t c = 0; c < channels && filters > 0; ++c)
      std::memcpy(to + c * width, from + c * channel_stride, filters * sizeof(float));
    return;
  }
  // A few filters at a time, since their rows may all fall in one set of the cache.
  for (int64_t block = 0; block < channels; block += kChannels) {
    for (int64_t few = 0; few < filters; few += kFilters) {
      const int64_t end = std::min(block + kChannels, channels);
      int64_t c = block;
      if constexpr (std::is_same_v<T, float>) {
        for (; channel_stride == 1 && few + kFilters <= filters && c + 4 <= end; c += 4) {
          for (const int64_t k : {few, few + 4})
            CopySquare(from + k * filter_stride + c, filter_stride, to + c * width + k, width);
        }
      }
      for (; c < end; ++c) {
        const auto weight = [&](int64_t k) {
          return CastElement<float>(from[c * channel_stride + (few + k) * filter_stride]);
        };
        float* row = to + c * width + few;
        if (few + kFilters > filters) {
          for (int64_t k = 0; k < filters - few; ++k) row[k] = weight(k);
          continue;
        }
        float whole[kFilters];
#pragma GCC unroll 8
        for (int64_t k = 0; k < kFilters; ++k) whole[k] = weight(k);
        std::ranges::copy(whole, row);
      }
    }
  }
}

}  // namespace

PhaseAxis FilterAxis::Phase(int64_t phase) const {
  const int64_t common = std::gcd(phases, dilation), step = phases / common;
  const int64_t start = dilation == 1 && pad == 0 ? phase : 0;  // A batch may have many phases.
  for (int64_t first = start; first < std::min(step, taps); ++first) {
    if (const int64_t reach = first * dilation - phase - pad; reach % phases == 0)
      return {first, step, (taps - first - 1) / step + 1, reach / phases, -dilation / common};
  }
  return {0, step, 0, 0, 1};
}

int64_t FilterAxis::MostTaps() const {
  return (taps - 1) / (phases / std::gcd(phases, dilation)) + 1;
}

void PackFilter(const int64_t* arguments, int64_t item, std::byte*) {
  const auto& a = *reinterpret_cast<const FilterPacking*>(arguments);
  const int64_t first = item % a.panels * a.width, phase = item / a.panels;
  const int64_t count = std::min(a.width, a.filters - first),
                group = phase / (a.y.phases * a.x.phases);
  const PhaseAxis y = a.y.Phase(phase / a.x.phases % a.y.phases), x = a.x.Phase(phase % a.x.phases);
  const int64_t rows = a.y.MostTaps(), columns = a.x.MostTaps();
  const int64_t* stride = a.filter.stride;
  float* panel = reinterpret_cast<float*>(a.to) + item * rows * columns * a.channels * a.width;
  a.filter.Visit([&](const auto* filter) {
    filter += (group * a.filters + first) * stride[0];
    for (int64_t tap = 0; tap < rows * columns; ++tap) {
      const int64_t r = tap / columns, s = tap % columns;
      const int64_t filled = r < y.taps && s < x.taps ? count : 0;
      const int64_t from = (y.first + r * y.step) * stride[2] + (x.first + s * x.step) * stride[3];
      float* to = panel + tap * a.channels * a.width;
      if (filled < a.width) std::fill_n(to, a.channels * a.width, 0);
      CopyTap(filter + from, stride[0], stride[1], filled, a.channels, to, a.width);
    }
  });
}

}  // namespace detfuse::cpu
