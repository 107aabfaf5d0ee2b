#include "codegen/cpu/transforms.h"

#include <cmath>

#include "runtime/parallel.h"

namespace detfuse::cpu {
namespace {

constexpr int kMaxPoints = 10;
using Numbers = std::vector<double>;

// 0, then pairs of opposite points. The last point, infinity, is not listed. Magnitudes near 1 keep
// the error low, and these have few enough bits that the map's and the result's transforms are
// exact in fp32.
Numbers FinitePoints(const WinogradAxis& axis) {
  switch (axis.points()) {
    case 4:
      return {0, 1, -1};
    case 6:
      return {0, 0.625, -0.625, 1.5, -1.5};
    case 8:
      return {0, 0.5, -0.5, 1, -1, 2, -2};
    case 10:
      return {0, 0.375, -0.375, 0.75, -0.75, 1.375, -1.375, 2.625, -2.625};
    default:
      return {};
  }
}

// The coefficients, lowest first, of the polynomial whose roots are all the points but one.
Numbers Vanishing(const Numbers& points, size_t spared) {
  Numbers coefficients = {1};
  for (size_t i = 0; i < points.size(); ++i) {
    if (i == spared) continue;
    coefficients.insert(coefficients.begin(), 0);
    for (size_t k = 0; k + 1 < coefficients.size(); ++k)
      coefficients[k] -= points[i] * coefficients[k + 1];
  }
  return coefficients;
}

// Of the terms `first`, `first + step` and so on.
Value Dot(const Numbers& coefficients, const Values& values, size_t first = 0, size_t step = 1) {
  std::optional<Value> sum;
  for (const bool units : {true, false}) {  // These first, since they need no product.
    for (size_t i = first; i < coefficients.size(); i += step) {
      const double factor = coefficients[i];
      if (factor == 0 || (factor == 1) != units) continue;
      sum = !sum    ? (units ? values[i] : values[i] * factor)
            : units ? *sum + values[i]
                    : MulAdd(values[i], factor, *sum);
    }
  }
  return *sum;
}

// Row p weighs the taps for point p.
std::vector<Numbers> FilterMatrix(const WinogradAxis& axis) {
  const Numbers points = FinitePoints(axis);
  std::vector<Numbers> matrix(axis.points(), Numbers(axis.taps));
  for (size_t p = 0; p < points.size(); ++p) {
    double scale = 1;
    for (const double other : points) scale *= other == points[p] ? 1 : points[p] - other;
    for (int tap = 0; tap < axis.taps; ++tap) matrix[p][tap] = std::pow(points[p], tap) / scale;
  }
  matrix.back().back() = 1;
  return matrix;
}

// A cache line of filters at a time, so that the loops are vectorised.
constexpr int kFilters = 16;
using Weights = std::array<float, kFilters>;

Weights Combine(const Numbers& row, const Weights* weights, int step) {
  Weights sum = {};
  for (const float factor : row) {
#pragma GCC unroll 16
    for (int k = 0; k < kFilters; ++k) sum[k] += factor * (*weights)[k];
    weights += step;
  }
  return sum;
}

}  // namespace

// Opposite points share their even and their odd terms.
Values TransformInput(const WinogradAxis& axis, const Values& inputs) {
  const Numbers points = FinitePoints(axis);
  Values factors;
  if (!points.empty()) factors.push_back(Dot(Vanishing(points, 0), inputs));
  for (size_t p = 1; p < points.size(); p += 2) {
    const Value even = Dot(Vanishing(points, p), inputs, 0, 2),
                odd = Dot(Vanishing(points, p), inputs, 1, 2);
    factors.insert(factors.end(), {even + odd, even - odd});
  }
  factors.push_back(Dot(Vanishing(points, points.size()), inputs));
  return factors;
}

Values TransformOutput(const WinogradAxis& axis, const Values& products) {
  const Numbers points = FinitePoints(axis);
  Values terms[2] = {products, products}, results;  // For even and for odd powers.
  for (size_t p = 1; p < points.size(); p += 2) {
    terms[0][p] = products[p] + products[p + 1];
    terms[1][p] = products[p] - products[p + 1];
  }
  for (int power = 0; power < axis.outputs; ++power) {
    Numbers row;
    for (const double point : points) row.push_back(point < 0 ? 0 : std::pow(point, power));
    row.push_back(power == axis.outputs - 1);
    results.push_back(Dot(row, terms[power % 2]));
  }
  return results;
}

void TransformFilter(const Tensor& filter, const WinogradTile& tile, int64_t width, float* to,
                     int threads) {
  constexpr int64_t kChannelsInItem = 32;
  const auto rows = FilterMatrix(tile[0]), columns = FilterMatrix(tile[1]);
  const int64_t filters = filter.shape[0], channels = filter.shape[1], plane = channels * width;
  const int64_t chunks = (channels + kChannelsInItem - 1) / kChannelsInItem;
  const auto transform = [&](const auto* weights, int64_t first, int64_t c) {
    Weights taps[kMaxPoints][kMaxPoints], half[kMaxPoints];
    for (int r = 0; r < tile[0].taps; ++r) {
      for (int s = 0; s < tile[1].taps; ++s) {
        const auto* from =
            weights + c * filter.strides[1] + r * filter.strides[2] + s * filter.strides[3];
        for (int k = 0; k < kFilters; ++k)
          taps[r][s][k] =
              first + k < filters ? CastElement<float>(from[(first + k) * filter.strides[0]]) : 0;
      }
    }
    float* out =
        to + first / width * rows.size() * columns.size() * plane + c * width + first % width;
    for (const Numbers& row : rows) {
      for (int s = 0; s < tile[1].taps; ++s) half[s] = Combine(row, &taps[0][s], kMaxPoints);
      for (const Numbers& column : columns) {
        std::copy_n(Combine(column, half, 1).begin(),
                    std::min<int64_t>(kFilters, width - first % width),
                    std::exchange(out, out + plane));
      }
    }
  };
  ParallelFor((filters + width - 1) / width * chunks, threads, [&](int64_t item) {
    const int64_t panel = item / chunks * width, chunk = item % chunks * kChannelsInItem;
    VisitDType(filter.dtype, [&]<class T>(T) {
      for (int64_t c = chunk; c < std::min(channels, chunk + kChannelsInItem); ++c) {
        for (int64_t k = panel; k < std::min(filters, panel + width); k += kFilters)
          transform(filter.as<T>(), k, c);
      }
    });
  });
}

}  // namespace detfuse::cpu
