// The hand-written RoIAlign kernels: any strides, any channel count, every method, 64-bit offsets.
// They run when a fused kernel cannot, and are compiled when detfuse is built.
//
// A launch pools the boxes of one list that belong to one level. A thread computes one element.
#include "ops/device/any_tensor.cuh"
#include "runtime/device/roi_regions.cuh"

// `LaunchRoiAlign` in prebuilt.cc fills this in.
struct Arguments {
  AnyTensor<2> boxes;
  AnyTensor<1> batch;
  AnyTensor<4> map, out;
  i64 rois, images, channels, height, width;
  i64 bins_y, bins_x, scale_bits, ratio, aligned, mode, method, angle_scale_bits;
  i64 position_sensitive, least_area_bits, area_limit_bits, drops_negative_areas;
  i64 invalid_boxes;
};

template <class T>
DEVICE void RoiAlign(const Arguments& a) {
  // Neighbouring threads read neighbouring memory: channels if those are innermost, else columns.
  const bool channels_last = a.map.stride[1] == 1;
  u64 index = ThreadIndex();
  int channel = channels_last ? Take(index, a.channels) : 0;
  const int px = Take(index, a.bins_x);
  const int py = Take(index, a.bins_y);
  if (!channels_last) channel = Take(index, a.channels);
  const i64 r = index;
  if (r >= a.rois) return;

  const auto method = static_cast<roi::Method>(a.method);
  roi::Box box = {};
  for (int i = 0; i < 5; ++i) {
    if (i < roi::BoxLength(method))
      box[i] = a.boxes.Load<f32>(r * a.boxes.stride[0] + i * a.boxes.stride[1]);
  }
  const float area = roi::Area(box, method);
  if (area < __uint_as_float(a.least_area_bits) || area >= __uint_as_float(a.area_limit_bits))
    return;
  const i64 image = a.batch.Load<i64>(r * a.batch.stride[0]);

  float value[1] = {};
  if (!roi::IsValid(box, image, a.images)) {
    if (channel == 0 && py == 0 && px == 0) atomicAdd(Global<u32>(a.invalid_boxes), 1);
  } else if (!a.drops_negative_areas || !roi::HasNegativeArea(box, method)) {
    const roi::Settings settings{static_cast<int>(a.bins_y),
                                 static_cast<int>(a.bins_x),
                                 __uint_as_float(a.scale_bits),
                                 static_cast<int>(a.ratio),
                                 a.aligned != 0,
                                 static_cast<roi::Mode>(a.mode),
                                 method,
                                 __uint_as_float(a.angle_scale_bits)};
    const i64 source = a.position_sensitive ? (channel * a.bins_y + py) * a.bins_x + px : channel;
    const T* plane =
        Global<const T>(a.map.address) + image * a.map.stride[0] + source * a.map.stride[1];
    const auto read = [&](int y, int x) {
      const float pixel = Widen(plane[y * a.map.stride[2] + x * a.map.stride[3]]);
      return [=](int) { return pixel; };
    };
    roi::VisitRegion(box, a.height, a.width, settings,
                     [&](const auto& region) { region.PoolBin(py, px, read, 1, value); });
  }
  a.out.Store(
      r * a.out.stride[0] + channel * a.out.stride[1] + py * a.out.stride[2] + px * a.out.stride[3],
      value[0]);
}

extern "C" __global__ void roi_align_f32(const Arguments a) { RoiAlign<f32>(a); }
extern "C" __global__ void roi_align_f16(const Arguments a) { RoiAlign<f16>(a); }
extern "C" __global__ void roi_align_bf16(const Arguments a) { RoiAlign<bf16>(a); }
