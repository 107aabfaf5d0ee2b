// Where RoIAlign samples. The interpreter, the hand-written kernels and the fused kernels all
// compile this text, so they agree on every tie.
#pragma once

#include "runtime/device/portable.cuh"

namespace roi {

enum class Mode {
  kAverage,
  kMaxSample,  // The largest interpolated sample, as in mmcv.
  kMaxCorner,  // The largest weighted corner, as in ONNX.
};

enum class Method {
  kUpright,
  kRotated,
  kRoundedPixels,    // RoIPool, as in torchvision and ONNX.
  kUnroundedPixels,  // RoIPool, as in mmcv.
};

struct Settings {
  int bins_y, bins_x;
  float scale;
  int ratio;  // Samples a bin along each axis; 0 adapts to the box.
  bool aligned;
  Mode mode;
  Method method;
  float angle_scale;
};

inline constexpr float kLargestFloat = 0x1.fffffep127f;

// Left, top, right, bottom and 0. A rotated box has its centre's x and y, width, height and angle.
using Box = float[5];

PORTABLE constexpr int BoxLength(Method method) { return method == Method::kRotated ? 5 : 4; }

// A box that fails this pools to 0 and is counted.
PORTABLE bool IsValid(const Box& box, long long image, long long images) {
  bool valid = image >= 0 && image < images;
  for (const float number : box) valid = valid && fabsf(number) <= kLargestFloat;
  return valid;
}

PORTABLE float SignedArea(const Box& box, Method method) {
  return method == Method::kRotated ? Times(box[2], box[3])
                                    : Times(box[2] - box[0], box[3] - box[1]);
}

// What chooses a box's level. It is finite and not negative, whatever the box.
PORTABLE float Area(const Box& box, Method method) {
  return fminf(fmaxf(SignedArea(box, method), 0), kLargestFloat);
}

// Whether the square root of its area is NaN, so that the frameworks' pyramids give it no map.
PORTABLE bool HasNegativeArea(const Box& box, Method method) {
  return !(SignedArea(box, method) >= 0);
}

// A coordinate of the image, on the map.
PORTABLE float Scaled(float coordinate, const Settings& settings) {
  return Times(coordinate, settings.scale) - (settings.aligned ? 0.5f : 0.0f);
}

// Two neighbours along one axis, and the weight of the second. `low` is -1 outside the map.
struct Sample {
  int low, high;
  float weight;
};

PORTABLE Sample SampleAt(float position, int length) {
  const bool inside = position >= -1 && position <= static_cast<float>(length);
  if (!inside || length == 0) return {-1, -1, 0};
  const float clamped = fmaxf(position, 0);
  if (clamped >= static_cast<float>(length - 1)) return {length - 1, length - 1, 0};
  const int low = static_cast<int>(clamped);
  return {low, low + 1, clamped - static_cast<float>(low)};
}

// The samples of a bin that need visiting. All others lie outside the map.
struct Range {
  int first, count;
};

// One axis of one box.
struct Axis {
  float start, bin;
  int samples;  // In each bin.
  int length;   // Of the map.
  bool adaptive;

  PORTABLE Axis(float low, float high, int bins, int map_length, const Settings& settings)
      : start(Scaled(low, settings)), length(map_length) {
    Divide(Scaled(high, settings) - start, bins, settings);
  }

  // One of a rotated box's own axes, on which its centre is 0. It has only positions.
  PORTABLE Axis(float size, int bins, const Settings& settings) : length(0) {
    start = Times(Divide(Times(size, settings.scale), bins, settings), -0.5f);
  }

  PORTABLE float Position(int p, int i) const {
    return start + Times(static_cast<float>(p), bin) +
           Times(static_cast<float>(i) + 0.5f, bin) / static_cast<float>(samples);
  }

  PORTABLE Sample At(int p, int i) const { return SampleAt(Position(p, i), length); }

  // The first adaptive sample of a bin that is not below `position`.
  PORTABLE int FirstFrom(int p, float position) const {
    int first = 0;
    for (int end = samples; first < end;) {
      const int middle = first + (end - first) / 2;
      if (Position(p, middle) < position) {
        first = middle + 1;
      } else {
        end = middle;
      }
    }
    return first;
  }

  // Adaptive samples rise by at least half a pixel, so however large the box, bisection finds the
  // first one on the map and at most twice the map's length follow it.
  PORTABLE Range Visited(int p) const {
    const long long most = 2LL * length + 4;
    if (!adaptive || samples <= most) return {0, samples};
    const int first = FirstFrom(p, -1);
    return {first, samples - first < most ? samples - first : static_cast<int>(most)};
  }

 private:
  // Returns the size that the bins share.
  PORTABLE float Divide(float size, int bins, const Settings& settings) {
    if (!settings.aligned) size = fmaxf(size, 1);
    bin = size / static_cast<float>(bins);
    adaptive = settings.ratio == 0;
    samples = adaptive ? static_cast<int>(fminf(fmaxf(ceilf(bin), 0), 0x1p30f)) : settings.ratio;
    return size;
  }
};

// The running value of one bin of one channel. `Real` is double in the interpreter.
template <class Real>
struct Pool {
  Real value;

  // `skips` says that some samples will not be visited. Those count as 0, like any outside.
  PORTABLE void Start(Mode mode, bool skips) {
    value = mode == Mode::kAverage || skips ? 0 : Times(-0x1p127f, 2);  // Minus infinity.
  }
  PORTABLE void Keep(Real term) { value = term > value || term != term ? term : value; }
  PORTABLE void AddOutside(Mode mode) {
    if (mode != Mode::kAverage) Keep(0);
  }
  // The corners are at (low y, low x), (low y, high x), (high y, low x) and (high y, high x).
  PORTABLE void Add(Mode mode, const Sample& y, const Sample& x, Real a, Real b, Real c, Real d) {
    const Real wa = Times(1 - y.weight, 1 - x.weight), wb = Times(1 - y.weight, x.weight);
    const Real wc = Times(y.weight, 1 - x.weight), wd = Times(y.weight, x.weight);
    if (mode == Mode::kAverage) {
      value = value + wa * a + wb * b + wc * c + wd * d;
    } else if (mode == Mode::kMaxSample) {
      Keep(wa * a + wb * b + wc * c + wd * d);
    } else {
      Keep(wa * a);
      Keep(wb * b);
      Keep(wc * c);
      Keep(wd * d);
    }
  }
};

// What a finished pool is multiplied by.
PORTABLE float Share(Mode mode, int samples_y, int samples_x) {
  const float count = Times(static_cast<float>(samples_y), static_cast<float>(samples_x));
  return mode == Mode::kAverage ? 1 / fmaxf(count, 1) : 1;
}

PORTABLE bool Skips(Range y, int samples_y, Range x, int samples_x) {
  return y.count < samples_y || x.count < samples_x || y.count == 0 || x.count == 0;
}

}  // namespace roi
