// The transforms of Winograd's minimal filtering, as Toom and Cook's method gives them: a tile and
// a filter are each evaluated at a few points, multiplied there, and interpolated.
#include <cmath>

#include "base/parallel.h"
#include "codegen/cpu/winograd.h"

namespace detfuse::cpu {
namespace {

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

// The sum of the rows of `weights`, each of `count` floats and `step` apart, times their factors.
void Combine(const Numbers& factors, const float* __restrict weights, int64_t step, int64_t count,
             float* __restrict sum) {
  for (const float factor : factors) {
    for (int64_t i = 0; i < count && factor != 0; ++i) sum[i] += factor * weights[i];
    weights += step;
  }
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
                     float* plain, int threads) {
  constexpr int64_t kChannelsInItem = 32;
  const auto rows = FilterMatrix(tile[0]), columns = FilterMatrix(tile[1]);
  const int64_t filters = filter.shape[0], channels = filter.shape[1], plane = channels * width;
  const int64_t chunks = (channels + kChannelsInItem - 1) / kChannelsInItem;
  ParallelFor((filters + width - 1) / width * chunks, threads, [&](int64_t item) {
    const int64_t panel = item / chunks, k = panel * width, c = item % chunks * kChannelsInItem;
    Tensor slice = filter;
    slice.shape[0] = std::min(width, filters - k);
    slice.shape[1] = std::min(kChannelsInItem, channels - c);
    slice.data += (k * filter.strides[0] + c * filter.strides[1]) * SizeOf(filter.dtype);
    const int64_t size = slice.shape[1] * width, line = tile[1].taps * size;
    std::vector<float> taps(tile[0].taps * line), half;
    CopyElements(slice, {DType::kF32,
                         slice.shape,
                         {1, width, line, size},
                         reinterpret_cast<std::byte*>(taps.data())});
    const int count = tile[0].taps * tile[1].taps;
    for (int tap = 0; tap < count; ++tap)
      std::copy_n(&taps[tap * size], size, plain + (panel * count + tap) * plane + c * width);
    float* out = to + panel * rows.size() * columns.size() * plane + c * width;
    for (const Numbers& row : rows) {
      half.assign(line, 0);
      Combine(row, taps.data(), line, line, half.data());
      for (const Numbers& column : columns) {
        std::fill_n(out, size, 0);
        Combine(column, half.data(), size, size, std::exchange(out, out + plane));
      }
    }
  });
}

}  // namespace detfuse::cpu
