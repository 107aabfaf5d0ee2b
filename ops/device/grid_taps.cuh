// The pixels that `grid_sample` blends along one axis, for the interpreter and the device.
#pragma once

#include "ops/device/formula.cuh"

namespace grid {

/// Each has as many taps as its value.
enum class Mode { kNearest = 1, kLinear = 2, kCubic = 4 };
enum class Padding { kZeros, kBorder, kReflection };

constexpr float kFarthest = 0x1p32f;  // In pixels, past any extent.
constexpr float kCubicAlpha = -0.75f;

struct Taps {
  long long pixel[4];  // -1 for a zero.
  float weight[4];
};

struct Axis {
  Mode mode;
  Padding padding;
  bool aligned;
  long long size;

  // Keys's kernel, at a distance of up to 1 and of 1 to 2.
  static PORTABLE float Near(float d) {
    return ((kCubicAlpha + 2) * d - kCubicAlpha - 3) * d * d + 1;
  }
  static PORTABLE float Far(float d) { return (((d - 5) * d + 8) * d - 4) * kCubicAlpha; }

  PORTABLE long long Pad(long long pixel) const {
    if (pixel >= 0 && pixel < size) return pixel;
    if (padding == Padding::kZeros || size == 0) return -1;
    if (padding == Padding::kBorder || size == 1) return pixel < 0 ? 0 : size - 1;
    // The mirrors stand at the centres of the outer pixels, or at their edges.
    const long long period = 2 * (size - aligned), phase = (pixel % period + period) % period;
    return phase < size ? phase : period - phase - !aligned;
  }

  /// No step of the position is contracted, so that every device breaks a tie in the same way.
  PORTABLE Taps At(float coordinate) const {
    const float scaled = Times(formula::Add(coordinate, 1.0f), static_cast<float>(size - aligned));
    const float free = Times(aligned ? scaled : formula::Sub(scaled, 1.0f), 0.5f);
    const float position = free > -kFarthest ? fminf(free, kFarthest) : -kFarthest;
    const float whole = mode == Mode::kNearest ? rintf(position) : floorf(position);
    const float d = position - whole;
    Taps taps = {{}, {1}};
    if (mode == Mode::kLinear) taps = {{}, {1 - d, d}};
    if (mode == Mode::kCubic) taps = {{}, {Far(d + 1), Near(d), Near(1 - d), Far(2 - d)}};
    for (int i = 0; i < static_cast<int>(mode); ++i)
      taps.pixel[i] = Pad(static_cast<long long>(whole) + i - (mode == Mode::kCubic));
    return taps;
  }
};

}  // namespace grid
