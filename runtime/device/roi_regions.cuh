// A box on its map, for each `roi::Method`. All three have the same constructor, and a `PoolBin`
// that pools bin (py, px) of `count` channels. `read(y, x)` gives a pixel, as a function from the
// channel to its value.
#pragma once

#include "runtime/device/roi_sampling.cuh"

namespace roi {

template <class Real, int kLanes, class Read>
PORTABLE void AddSample(Mode mode, const Sample& y, const Sample& x, const Read& read, int count,
                        Pool<Real> (&pools)[kLanes]) {
  if (y.low < 0 || x.low < 0) {
    for (int l = 0; l < count; ++l) pools[l].AddOutside(mode);
    return;
  }
  const auto a = read(y.low, x.low), b = read(y.low, x.high);
  const auto c = read(y.high, x.low), d = read(y.high, x.high);
  for (int l = 0; l < count; ++l) pools[l].Add(mode, y, x, a(l), b(l), c(l), d(l));
}

struct UprightRegion {
  Axis y, x;
  Mode mode;

  PORTABLE UprightRegion(const Box& box, int height, int width, const Settings& settings)
      : y(box[1], box[3], settings.bins_y, height, settings),
        x(box[0], box[2], settings.bins_x, width, settings),
        mode(settings.mode) {}

  template <class Real, int kLanes, class Read>
  PORTABLE void PoolBin(int py, int px, const Read& read, int count, Real (&run)[kLanes]) const {
    const Range rows = y.Visited(py), columns = x.Visited(px);
    Pool<Real> pools[kLanes];
    for (int l = 0; l < count; ++l)
      pools[l].Start(mode, Skips(rows, y.samples, columns, x.samples));
    for (int i = 0; i < rows.count; ++i) {
      const Sample row = y.At(py, rows.first + i);
      for (int j = 0; j < columns.count; ++j)
        AddSample(mode, row, x.At(px, columns.first + j), read, count, pools);
    }
    for (int l = 0; l < count; ++l) run[l] = pools[l].value * Share(mode, y.samples, x.samples);
  }
};

struct RotatedRegion {
  struct Point {
    float y, x;
  };

  Axis down, across;  // The box's own axes.
  Point centre;
  float sine, cosine;
  int height, width;

  PORTABLE RotatedRegion(const Box& box, int map_height, int map_width, const Settings& settings)
      : down(box[3], settings.bins_y, settings),
        across(box[2], settings.bins_x, settings),
        centre{Scaled(box[1], settings), Scaled(box[0], settings)},
        height(map_height),
        width(map_width) {
    // Devices round these differently in fp32.
    const double angle = Times(box[4], settings.angle_scale);
    sine = static_cast<float>(sin(angle));
    cosine = static_cast<float>(cos(angle));
  }

  // Where on the map the box's own position `v` down and `u` across lies.
  PORTABLE Point Place(float v, float u) const {
    return {Times(v, cosine) - Times(u, sine) + centre.y,
            Times(v, sine) + Times(u, cosine) + centre.x};
  }

  PORTABLE Range Rows(int py) const { return Visited(down, py, {cosine, sine}); }
  PORTABLE Range Columns(int px) const { return Visited(across, px, {-sine, cosine}); }

  template <class Real, int kLanes, class Read>
  PORTABLE void PoolBin(int py, int px, const Read& read, int count, Real (&run)[kLanes]) const {
    const Range rows = Rows(py), columns = Columns(px);
    Pool<Real> pools[kLanes];
    for (int l = 0; l < count; ++l) pools[l].Start(Mode::kAverage, false);
    for (int i = 0; i < rows.count; ++i) {
      const float v = down.Position(py, rows.first + i);
      for (int j = 0; j < columns.count; ++j) {
        const Point at = Place(v, across.Position(px, columns.first + j));
        AddSample(Mode::kAverage, SampleAt(at.y, height), SampleAt(at.x, width), read, count,
                  pools);
      }
    }
    for (int l = 0; l < count; ++l)
      run[l] = pools[l].value * Share(Mode::kAverage, down.samples, across.samples);
  }

 private:
  // Of adaptive samples, those within the map's shadow on an axis that points in this direction.
  // Many are about a pixel apart, so the limit applies only where rounding has heaped them up.
  PORTABLE Range Visited(const Axis& axis, int p, Point direction) const {
    if (!axis.adaptive) return {0, axis.samples};
    const float half_y = Times(height, 0.5f), half_x = Times(width, 0.5f);
    const float middle =
        Times(direction.y, half_y - 0.5f - centre.y) + Times(direction.x, half_x - 0.5f - centre.x);
    const float reach = Times(fabsf(direction.y), half_y) + Times(fabsf(direction.x), half_x) + 2;
    if (middle - reach <= axis.start && -axis.start <= middle + reach) return {0, axis.samples};
    const int first = axis.FirstFrom(p, middle - reach);
    const int count = axis.FirstFrom(p, middle + reach) - first;
    const long long most = 8LL + height + width;
    return {first, count < most ? count : static_cast<int>(most)};
  }
};

// One axis of a box of RoIPool, whose bins are whole pixels.
struct PixelAxis {
  float start, bin;
  int length;  // Of the map, or 0 if the box is empty.
  bool rounded;

  PORTABLE PixelAxis(float low, float high, int bins, int map_length, const Settings& settings)
      : start(Times(low, settings.scale)),
        length(map_length),
        rounded(settings.method == Method::kRoundedPixels) {
    float size = Times(high + 1, settings.scale) - start;
    if (rounded) {
      start = roundf(start);
      const double end = roundf(Times(high, settings.scale));
      size = fmaxf(static_cast<float>(end - start + 1), 1);
    }
    if (!(size > 0)) length = 0;
    bin = size / static_cast<float>(bins);
  }

  PORTABLE Range Pixels(int p) const {
    const float low = p, high = p + 1;
    // mmcv's kernel exists only for GPUs, whose compiler fuses this product and sum.
    const int first = Clamp(rounded ? floorf(Times(low, bin)) + start : fmaf(low, bin, start));
    const int end =
        Clamp(rounded ? ceilf(Times(high, bin)) + start : ceilf(fmaf(high, bin, start)));
    return {first, end > first ? end - first : 0};
  }

 private:
  PORTABLE int Clamp(float edge) const {
    return edge >= static_cast<float>(length) ? length : static_cast<int>(fmaxf(edge, 0));
  }
};

struct PixelRegion {
  PixelAxis y, x;

  PORTABLE PixelRegion(const Box& box, int height, int width, const Settings& settings)
      : y(box[1], box[3], settings.bins_y, height, settings),
        x(box[0], box[2], settings.bins_x, width, settings) {}

  template <class Real, int kLanes, class Read>
  PORTABLE void PoolBin(int py, int px, const Read& read, int count, Real (&run)[kLanes]) const {
    const Range rows = y.Pixels(py), columns = x.Pixels(px);
    const bool empty = rows.count == 0 || columns.count == 0;
    for (int l = 0; l < count; ++l) run[l] = empty ? 0 : -kLargestFloat;
    for (int i = 0; i < rows.count; ++i) {
      for (int j = 0; j < columns.count; ++j) {
        const auto pixel = read(rows.first + i, columns.first + j);
        for (int l = 0; l < count; ++l) run[l] = pixel(l) > run[l] ? pixel(l) : run[l];
      }
    }
  }
};

// Calls `visit` with the region that the settings' method gives.
template <class Visit>
PORTABLE void VisitRegion(const Box& box, int height, int width, const Settings& settings,
                          const Visit& visit) {
  if (settings.method == Method::kUpright) {
    visit(UprightRegion(box, height, width, settings));
  } else if (settings.method == Method::kRotated) {
    visit(RotatedRegion(box, height, width, settings));
  } else {
    visit(PixelRegion(box, height, width, settings));
  }
}

}  // namespace roi
