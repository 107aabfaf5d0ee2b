#include "runtime/cpu/roi_align.h"

#include <atomic>

#include "runtime/device/roi_regions.cuh"

namespace detfuse {
namespace {

struct Arguments {
  HostBoxes list;
  HostOperand<4> map, out;
  int64_t rois, images, channels, height, width;
  int64_t bins_y, bins_x, scale_bits, ratio, aligned, mode, method, angle_scale_bits;
  int64_t position_sensitive, least_area_bits, area_limit_bits, drops_negative_areas;
  int64_t invalid_boxes;
};

// Channels that share the work of finding the samples.
constexpr int kChannels = 64;

// Pools `count` channels, `step` apart, of bin (py, px).
template <class T>
void PoolChannels(const Arguments& a, const auto& region, int py, int px, const T* first,
                  int64_t step, int count, float (&results)[kChannels]) {
  const auto read = [&](int y, int x) {
    const T* pixel = first + y * a.map.stride[2] + x * a.map.stride[3];
    return [=](int c) { return CastElement<float>(pixel[c * step]); };
  };
  region.PoolBin(py, px, read, count, results);
}

}  // namespace

int64_t HostBoxes::Load(int64_t r, roi::Method method, roi::Box& box) const {
  std::ranges::fill(box, 0);
  for (int i = 0; i < roi::BoxLength(method); ++i)
    box[i] = boxes.Load<float>(r * boxes.stride[0] + i * boxes.stride[1]);
  return batch.Load<int64_t>(r * batch.stride[0]);
}

void CountInvalidBox(int64_t counter_address) {
  ++std::atomic_ref(*reinterpret_cast<uint32_t*>(counter_address));
}

void RoiAlignOnHost(const int64_t* arguments, int64_t r, std::byte*) {
  const auto& a = *reinterpret_cast<const Arguments*>(arguments);
  const roi::Settings settings{static_cast<int>(a.bins_y),
                               static_cast<int>(a.bins_x),
                               FromBits(a.scale_bits),
                               static_cast<int>(a.ratio),
                               a.aligned != 0,
                               static_cast<roi::Mode>(a.mode),
                               static_cast<roi::Method>(a.method),
                               FromBits(a.angle_scale_bits)};
  roi::Box box;
  const int64_t image = a.list.Load(r, settings.method, box);
  const float area = roi::Area(box, settings.method);
  if (area < FromBits(a.least_area_bits) || area >= FromBits(a.area_limit_bits)) return;
  const bool valid = roi::IsValid(box, image, a.images);
  if (!valid) CountInvalidBox(a.invalid_boxes);
  const bool dropped = a.drops_negative_areas && roi::HasNegativeArea(box, settings.method);

  const int64_t bins = a.bins_y * a.bins_x;
  const int64_t step = a.map.stride[1] * (a.position_sensitive ? bins : 1);
  roi::VisitRegion(box, a.height, a.width, settings, [&](const auto& region) {
    for (int64_t c = 0; c < a.channels; c += kChannels) {
      const int count = std::min<int64_t>(a.channels - c, kChannels);
      for (int64_t bin = 0; bin < bins; ++bin) {
        const int py = bin / a.bins_x, px = bin % a.bins_x;
        float results[kChannels] = {};
        a.map.Visit([&]<class T>(const T* map) {
          if constexpr (!std::is_integral_v<T>) {  // No map holds integers.
            if (!valid || dropped) return;
            map +=
                image * a.map.stride[0] + c * step + a.position_sensitive * bin * a.map.stride[1];
            PoolChannels(a, region, py, px, map, step, count, results);
          }
        });
        a.out.Visit([&]<class T>(T* out) {
          out += r * a.out.stride[0] + py * a.out.stride[2] + px * a.out.stride[3];
          for (int i = 0; i < count; ++i)
            out[(c + i) * a.out.stride[1]] = CastElement<T>(results[i]);
        });
      }
    }
  });
}

}  // namespace detfuse
