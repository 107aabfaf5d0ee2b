#include "runtime/cpu/filter.h"

#include <numeric>

namespace detfuse::cpu {

PhaseAxis FilterAxis::Phase(int64_t phase) const {
  const int64_t common = std::gcd(phases, dilation), step = phases / common;
  for (int64_t first = 0; first < std::min(step, taps); ++first) {
    if (const int64_t reach = first * dilation - phase - pad; reach % phases == 0)
      return {first, step, (taps - first - 1) / step + 1, reach / phases, -dilation / common};
  }
  return {0, step, 0, 0, 1};
}

int64_t FilterAxis::MostTaps() const {
  return (taps - 1) / (phases / std::gcd(phases, dilation)) + 1;
}

void PackFilter(const int64_t* arguments, int64_t item, std::byte*) {
  constexpr int64_t kChannels = 128, kFilters = 8;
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
      // A few filters at a time, since their rows may all fall in one set of the cache.
      for (int64_t block = 0; block < a.channels; block += kChannels) {
        for (int64_t few = 0; few < filled; few += kFilters) {
          for (int64_t c = block; c < std::min(block + kChannels, a.channels); ++c) {
            for (int64_t k = few; k < std::min(few + kFilters, filled); ++k)
              to[c * a.width + k] =
                  CastElement<float>(filter[from + c * stride[1] + k * stride[0]]);
          }
        }
      }
    }
  });
}

}  // namespace detfuse::cpu
