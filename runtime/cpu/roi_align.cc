#include "runtime/cpu/roi_align.h"

#include <atomic>

#include "runtime/device/roi_sampling.cuh"

namespace detfuse {
namespace {

struct Arguments {
  HostBoxes list;
  HostOperand<4> map, out;
  int64_t rois, images, channels, height, width;
  int64_t bins_y, bins_x, scale_bits, ratio, aligned, mode, position_sensitive;
  int64_t least_area_bits, area_limit_bits, drops_negative_areas;
  int64_t invalid_boxes;
};

// Channels that share the work of finding the samples.
constexpr int kChannels = 64;

// Pools `count` channels, `step` apart, of bin (py, px).
template <class T>
void PoolChannels(const Arguments& a, const roi::Axis& y, const roi::Axis& x, int py, int px,
                  const T* first, int64_t step, int count, float* results) {
  const auto mode = static_cast<roi::Mode>(a.mode);
  const roi::Range rows = y.Visited(py), columns = x.Visited(px);
  roi::Pool<float> pools[kChannels];
  for (int c = 0; c < count; ++c)
    pools[c].Start(mode, roi::Skips(rows, y.samples, columns, x.samples));
  for (int i = 0; i < rows.count; ++i) {
    const roi::Sample sy = y.At(py, rows.first + i);
    for (int j = 0; j < columns.count; ++j) {
      const roi::Sample sx = x.At(px, columns.first + j);
      for (int c = 0; c < count; ++c) {
        const auto read = [&](int row, int column) {
          return CastElement<float>(
              first[c * step + row * a.map.stride[2] + column * a.map.stride[3]]);
        };
        if (sy.low < 0 || sx.low < 0) {
          pools[c].AddOutside(mode);
        } else {
          pools[c].Add(mode, sy, sx, read(sy.low, sx.low), read(sy.low, sx.high),
                       read(sy.high, sx.low), read(sy.high, sx.high));
        }
      }
    }
  }
  for (int c = 0; c < count; ++c)
    results[c] = pools[c].value * roi::Share(mode, y.samples, x.samples);
}

}  // namespace

int64_t HostBoxes::Load(int64_t r, float (&box)[4]) const {
  for (int i = 0; i < 4; ++i) box[i] = boxes.Load<float>(r * boxes.stride[0] + i * boxes.stride[1]);
  return batch.Load<int64_t>(r * batch.stride[0]);
}

void CountInvalidBox(int64_t counter_address) {
  ++std::atomic_ref(*reinterpret_cast<uint32_t*>(counter_address));
}

void RoiAlignOnHost(const int64_t* arguments, int64_t r, std::byte*) {
  const auto& a = *reinterpret_cast<const Arguments*>(arguments);
  float box[4];
  const int64_t image = a.list.Load(r, box);
  const float area = roi::Area(box);
  if (area < FromBits(a.least_area_bits) || area >= FromBits(a.area_limit_bits)) return;
  const bool valid = roi::IsValid(box, image, a.images);
  if (!valid) CountInvalidBox(a.invalid_boxes);
  const bool dropped = a.drops_negative_areas && roi::HasNegativeArea(box);

  const roi::Settings settings{static_cast<int>(a.bins_y), static_cast<int>(a.bins_x),
                               FromBits(a.scale_bits), static_cast<int>(a.ratio), a.aligned != 0};
  const roi::Axis y(box[1], box[3], settings.bins_y, a.height, settings);
  const roi::Axis x(box[0], box[2], settings.bins_x, a.width, settings);
  const int64_t bins = a.bins_y * a.bins_x;
  const int64_t step = a.map.stride[1] * (a.position_sensitive ? bins : 1);
  for (int64_t c = 0; c < a.channels; c += kChannels) {
    const int count = std::min<int64_t>(a.channels - c, kChannels);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const int py = bin / a.bins_x, px = bin % a.bins_x;
      float results[kChannels] = {};
      a.map.Visit([&](const auto* map) {
        if (!valid || dropped) return;
        map += image * a.map.stride[0] + c * step + a.position_sensitive * bin * a.map.stride[1];
        PoolChannels(a, y, x, py, px, map, step, count, results);
      });
      a.out.Visit([&]<class T>(T* out) {
        out += r * a.out.stride[0] + py * a.out.stride[2] + px * a.out.stride[3];
        for (int i = 0; i < count; ++i) out[(c + i) * a.out.stride[1]] = CastElement<T>(results[i]);
      });
    }
  }
}

}  // namespace detfuse
