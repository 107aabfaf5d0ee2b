#include "codegen/cpu/filter.h"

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
    for (int64_t c = 0; c < a.channels; ++c) {
      for (int64_t tap = 0; tap < rows * columns; ++tap) {
        const int64_t r = tap / columns, s = tap % columns,
                      filled = r < y.taps && s < x.taps ? count : 0;
        const int64_t from =
            c * stride[1] + (y.first + r * y.step) * stride[2] + (x.first + s * x.step) * stride[3];
        float* to = panel + (tap * a.channels + c) * a.width;
        for (int64_t k = 0; k < filled; ++k)
          to[k] = CastElement<float>(filter[from + k * stride[0]]);
        std::fill(to + filled, to + a.width, 0);
      }
    }
  });
}

}  // namespace detfuse::cpu
