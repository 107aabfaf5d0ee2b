// The hand-written RoIAlign kernels: any strides, any channel count, every mode, 64-bit offsets.
// They run when a fused kernel cannot, and are compiled when detfuse is built.
//
// A thread computes one element of the result.
#include "ops/device/element.cuh"
#include "ops/device/roi_sampling.cuh"

// `HandWrittenRoiAlign` in roi_align_kernel.cc fills this in.
struct Arguments {
  struct {
    i64 address, dtype, stride[4];
  } boxes, batch, map, out;
  i64 rois, images, channels, height, width;
  i64 bins_y, bins_x, scale_bits, ratio, aligned, mode;
  i64 invalid_boxes;
};

DEVICE f32 LoadFloat(i64 address, i64 dtype, i64 offset) {
  switch (static_cast<DType>(dtype)) {
    case DType::kF16:
      return Widen(Global<const f16>(address)[offset]);
    case DType::kBF16:
      return Widen(Global<const bf16>(address)[offset]);
    default:
      return Global<const f32>(address)[offset];
  }
}

DEVICE void StoreFloat(i64 address, i64 dtype, i64 offset, f32 value) {
  switch (static_cast<DType>(dtype)) {
    case DType::kF16:
      Global<f16>(address)[offset] = Narrow<f16>(value);
      break;
    case DType::kBF16:
      Global<bf16>(address)[offset] = Narrow<bf16>(value);
      break;
    default:
      Global<f32>(address)[offset] = value;
  }
}

// Takes the fastest-changing coordinate off a flat index.
DEVICE int Take(u64& index, i64 extent) {
  const int coordinate = index % extent;
  index /= extent;
  return coordinate;
}

template <class T>
DEVICE void RoiAlign(const Arguments& a) {
  // Neighbouring threads read neighbouring memory: channels if those are innermost, else columns.
  const bool channels_last = a.map.stride[1] == 1;
  u64 index = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x;
  int channel = channels_last ? Take(index, a.channels) : 0;
  const int px = Take(index, a.bins_x);
  const int py = Take(index, a.bins_y);
  if (!channels_last) channel = Take(index, a.channels);
  const i64 r = index;
  if (r >= a.rois) return;

  float box[4];
  for (int i = 0; i < 4; ++i) {
    box[i] = LoadFloat(a.boxes.address, a.boxes.dtype, r * a.boxes.stride[0] + i * a.boxes.stride[1]);
  }
  const i64 image = static_cast<DType>(a.batch.dtype) == DType::kI64
                        ? Global<const i64>(a.batch.address)[r * a.batch.stride[0]]
                        : Global<const i32>(a.batch.address)[r * a.batch.stride[0]];

  float value = 0;
  if (roi::IsValid(box, image, a.images)) {
    const roi::Settings settings{static_cast<int>(a.bins_y), static_cast<int>(a.bins_x),
                                 __uint_as_float(a.scale_bits), static_cast<int>(a.ratio),
                                 a.aligned != 0, static_cast<roi::Mode>(a.mode)};
    const roi::Axis y(box[1], box[3], settings.bins_y, a.height, settings);
    const roi::Axis x(box[0], box[2], settings.bins_x, a.width, settings);
    const T* plane = Global<const T>(a.map.address) + image * a.map.stride[0] + channel * a.map.stride[1];
    value = roi::PoolBin<float>(settings.mode, y, x, py, px, [&](int row, int column) {
      return Widen(plane[row * a.map.stride[2] + column * a.map.stride[3]]);
    });
  } else if (channel == 0 && py == 0 && px == 0) {
    atomicAdd(Global<u32>(a.invalid_boxes), 1);
  }
  const i64* stride = a.out.stride;
  StoreFloat(a.out.address, a.out.dtype,
             r * stride[0] + channel * stride[1] + py * stride[2] + px * stride[3], value);
}

extern "C" __global__ void roi_align_f32(const Arguments a) { RoiAlign<f32>(a); }
extern "C" __global__ void roi_align_f16(const Arguments a) { RoiAlign<f16>(a); }
extern "C" __global__ void roi_align_bf16(const Arguments a) { RoiAlign<bf16>(a); }
