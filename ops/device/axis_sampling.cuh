// Where a resize, a pad or a crop reads along one axis. The interpreter and the kernels both
// compile this text, so they agree on every tie.
#pragma once

#include "runtime/device/portable.cuh"

namespace sampling {

enum class Rule {
  kKeep,
  // The index moves by `before`, and the rule says what lies past the ends.
  kConstant,
  kEdge,
  kReflect,
  kWrap,
  // The index is scaled, and the rule says what to make of a fraction.
  kFloor,
  kCeil,
  kRoundPreferFloor,
  kRoundPreferCeil,
  kCeilIfShrinking,  // Else the floor.
  kLinear,
  // The index is `(at * step + offset) / divisor`, in whole numbers, so that no tie is lost.
  kExact,
};

enum class Coordinates {
  kAsymmetric,
  kHalfPixel,
  kPytorchHalfPixel,
  kAlignCorners,
  kHalfPixelSymmetric,
  kTfHalfPixel,
  kPytorchAsymmetric,  // It multiplies by the inverse, which breaks some ties the other way.
};

// Two neighbours, and the weight of the second. `low` is -1 where a constant pads.
struct Tap {
  int low, high;
  float weight;
};

struct Axis {
  Rule rule;
  int in, out, before;
  Coordinates coordinates;
  float scale;  // 0 for `out / in`.
  long long step, offset, divisor;
  bool inset;  // Whether the `out` scaled indices start at `before`, with a constant around them.

  PORTABLE float Position(float at) const {
    const float from = in, to = out, factor = scale != 0 ? scale : to / from;
    if (coordinates == Coordinates::kAsymmetric) return at / factor;
    if (coordinates == Coordinates::kPytorchAsymmetric)
      return Times(at, scale != 0 ? 1 / scale : from / to);
    if (coordinates == Coordinates::kAlignCorners)
      return out == 1 ? 0 : Times(at, from - 1) / (to - 1);
    if (coordinates == Coordinates::kPytorchHalfPixel && out == 1) return 0;
    const float centre = (at + 0.5f) / factor;
    if (coordinates == Coordinates::kTfHalfPixel) return centre;
    if (coordinates != Coordinates::kHalfPixelSymmetric) return centre - 0.5f;
    return Times(from / 2, 1 - to / Times(factor, from)) + centre - 0.5f;
  }

  PORTABLE int Shifted(int at) const {
    const long long index = static_cast<long long>(at) - before;
    if (index >= 0 && index < in) return index;
    if (rule == Rule::kConstant) return -1;
    if (rule == Rule::kEdge || in <= 1) return index < 0 ? 0 : in - 1;
    const long long period = rule == Rule::kWrap ? in : 2LL * in - 2;
    const long long phase = (index % period + period) % period;
    return phase < in ? phase : period - phase;
  }

  PORTABLE Tap At(int at) const {
    if (rule == Rule::kKeep) return {at, at, 0};
    if (rule < Rule::kFloor) return {Shifted(at), Shifted(at), 0};
    if (inset) {
      const long long index = static_cast<long long>(at) - before;
      if (index < 0 || index >= out) return {-1, -1, 0};
      at = index;
    }
    if (rule == Rule::kExact) {
      const long long index = (at * step + offset) / divisor;
      const int nearest = index < 0 ? 0 : index < in ? index : in - 1;
      return {nearest, nearest, 0};
    }
    const float position = fmaxf(Position(static_cast<float>(at)), 0);
    const bool shrinks = rule == Rule::kCeilIfShrinking && (scale != 0 ? scale < 1 : out < in);
    const float whole = rule == Rule::kCeil || shrinks    ? ceilf(position)
                        : rule == Rule::kRoundPreferFloor ? ceilf(position - 0.5f)
                        : rule == Rule::kRoundPreferCeil  ? floorf(position + 0.5f)
                                                          : floorf(position);
    if (whole >= static_cast<float>(in - 1)) return {in - 1, in - 1, 0};
    const int low = static_cast<int>(whole);
    return rule == Rule::kLinear ? Tap{low, low + 1, position - whole} : Tap{low, low, 0};
  }
};

}  // namespace sampling
