// The transforms of Winograd's minimal filtering, as Toom and Cook's method gives them: a tile and
// a filter are each evaluated at a few points, multiplied there, and interpolated.
#include <cmath>

#include "codegen/cpu/winograd.h"

namespace detfuse::cpu {
namespace {

using Numbers = std::vector<double>;

// Pairs of opposite points, after 0 if their number is odd. The last point, infinity, is not
// listed. Magnitudes near 1 keep the error low, and these have few enough bits that the map's and
// the result's transforms are exact in fp32.
Numbers FinitePoints(const WinogradAxis& axis) {
  switch (axis.points()) {
    case 4:
      return {0, 1, -1};
    case 5:
      return {0.5, -0.5, 1.25, -1.25};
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

// What weighs a phase's taps for finite point p.
Numbers Powers(const Numbers& points, size_t p, size_t taps) {
  Numbers row = {1};
  for (const double other : points) row[0] /= other == points[p] ? 1 : points[p] - other;
  while (row.size() < taps) row.push_back(row.back() * points[p]);
  return row;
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

// `row(p)` weighs the values for finite point p. Opposite points share their even and their odd
// terms, of which one kind changes its sign: the odd if 0 is a point, and else the even.
Values AtFinitePoints(const Numbers& points, const Values& values,
                      const std::function<Numbers(size_t)>& row) {
  const size_t changing = points.size() % 2;
  Values results;
  if (changing == 1) results.push_back(Dot(row(0), values));
  for (size_t p = changing; p < points.size(); p += 2) {
    Numbers terms = row(p);
    if (terms.size() == 1) {
      results.insert(results.end(), {Dot(terms, values), Dot(row(p + 1), values)});
      continue;
    }
    const Value same = Dot(terms, values, 1 - changing, 2);
    // The last changing term's coefficient is applied with the sign, which saves a product.
    const double scale = terms[terms.size() - 1 - (terms.size() - 1 + changing) % 2];
    for (double& term : terms) term /= scale;
    const Value rest = Dot(terms, values, changing, 2);
    results.insert(results.end(), {MulAdd(rest, scale, same), MulAdd(rest, -scale, same)});
  }
  return results;
}

}  // namespace

Values TransformInput(const WinogradAxis& axis, const Values& inputs) {
  const Numbers points = FinitePoints(axis);
  Values factors = AtFinitePoints(points, inputs, [&](size_t p) { return Vanishing(points, p); });
  if (inputs.size() > points.size())
    factors.push_back(Dot(Vanishing(points, points.size()), inputs));
  return factors;
}

Values TransformFilter(const WinogradAxis& axis, const Values& taps) {
  const Numbers points = FinitePoints(axis);
  Values weights =
      AtFinitePoints(points, taps, [&](size_t p) { return Powers(points, p, taps.size()); });
  if (axis.outputs + std::ssize(taps) > axis.points()) weights.push_back(taps.back());
  return weights;
}

std::vector<double> WeighTaps(const WinogradAxis& axis, int pixel) {
  const Numbers points = FinitePoints(axis);
  const size_t point = pixel / axis.stride;
  Numbers factors(axis.taps);
  if (point == points.size()) {
    factors[pixel - (axis.outputs - 1) * axis.stride] = 1;
    return factors;
  }
  const Numbers powers = Powers(points, point, axis.taps);
  for (int tap = pixel % axis.stride; tap < axis.taps; tap += axis.stride)
    factors[tap] = powers[tap / axis.stride];
  return factors;
}

Values TransformOutput(const WinogradAxis& axis, const Values& products) {
  const Numbers points = FinitePoints(axis);
  Values terms[2] = {products, products}, results;  // For even and for odd powers.
  for (size_t p = points.size() % 2; p < points.size(); p += 2) {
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

}  // namespace detfuse::cpu
