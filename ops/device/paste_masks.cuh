// The GPU's `paste_masks`. A block writes a band of rows of one mask's image, and its threads take
// neighbouring columns.
#pragma once

#include "ops/device/any_tensor.cuh"
#include "runtime/device/mask_taps.cuh"

struct Arguments {
  AnyTensor<3> masks;
  AnyTensor<2> boxes;
  AnyTensor<3> out;
  i64 mask_height, mask_width, height, width, band_rows, bands;
};

extern "C" __global__ void paste_masks(const Arguments a) {
  const i64 mask = blockIdx.x / static_cast<u32>(a.bands);
  const int top = blockIdx.x % static_cast<u32>(a.bands) * a.band_rows;
  const int bottom = min(top + a.band_rows, a.height);
  const auto corner = [&](int i) {
    return a.boxes.Load<i64>(mask * a.boxes.stride[0] + i * a.boxes.stride[1]);
  };
  const masks::Axis rows(corner(1), corner(3), a.mask_height, a.height);
  const masks::Axis columns(corner(0), corner(2), a.mask_width, a.width);
  for (u32 x = threadIdx.x; x < a.width; x += blockDim.x) {
    const bool covered = columns.Covers(x);
    const masks::Tap across = columns.At(covered ? x : columns.begin);
    const auto row = [&](int at) {
      const i64 first = mask * a.masks.stride[0] + at * a.masks.stride[1];
      return across.Blend(a.masks.Load<f32>(first + across.low * a.masks.stride[2]),
                          a.masks.Load<f32>(first + across.high * a.masks.stride[2]));
    };
#pragma unroll 1
    for (int y = top; y < bottom; ++y) {
      f32 pixel = 0;
      if (covered && rows.Covers(y)) {
        const masks::Tap down = rows.At(y);
        pixel = down.Blend(row(down.low), row(down.high));
      }
      a.out.Store(mask * a.out.stride[0] + y * a.out.stride[1] + x * a.out.stride[2], pixel);
    }
  }
}
