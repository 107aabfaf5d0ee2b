// The CPU's `paste_masks`.
#include <algorithm>
#include <cstring>

#include "runtime/cpu/kernel.h"
#include "runtime/device/mask_taps.cuh"

namespace detfuse {
namespace {

struct Arguments {
  HostOperand<3> masks;
  HostOperand<2> boxes;
  HostOperand<3> out;
  int64_t mask_height, mask_width, height, width, band_rows, bands;
};

// A row of a mask, resized to the columns that its box covers. It serves many rows of the image.
struct StretchedRow {
  float* pixels;
  int row = -1;

  void Take(const Arguments& a, int64_t mask, int wanted, const masks::Axis& columns) {
    if (std::exchange(row, wanted) == wanted) return;
    a.masks.Visit([&](const auto* cells) {
      cells += mask * a.masks.stride[0] + row * a.masks.stride[1];
      const auto cell = [&](int at) { return CastElement<float>(cells[at * a.masks.stride[2]]); };
      for (int x = columns.begin; x < columns.end; ++x) {
        const masks::Tap across = columns.At(x);
        pixels[x] = across.Blend(cell(across.low), cell(across.high));
      }
    });
  }
};

template <class T>
void Clear(T* line, int64_t step, int64_t begin, int64_t end) {
  if (step == 1) {
    std::memset(static_cast<void*>(line + begin), 0, (end - begin) * sizeof(T));
  } else {
    for (int64_t x = begin; x < end; ++x) line[x * step] = CastElement<T>(0.0f);
  }
}

// An item is a band of rows of one mask's image. The scratch has room for two rows.
void PasteMasks(const int64_t* arguments, int64_t item, std::byte* scratch) {
  const auto& a = *reinterpret_cast<const Arguments*>(arguments);
  const int64_t mask = item / a.bands, top = item % a.bands * a.band_rows, step = a.out.stride[2];
  const auto corner = [&](int i) {
    return a.boxes.Load<int64_t>(mask * a.boxes.stride[0] + i * a.boxes.stride[1]);
  };
  const masks::Axis rows(corner(1), corner(3), a.mask_height, a.height);
  const masks::Axis columns(corner(0), corner(2), a.mask_width, a.width);
  auto* floats = reinterpret_cast<float*>(scratch + kScratchHeaderBytes);
  StretchedRow upper{floats}, lower{floats + a.width};
  a.out.Visit([&]<class T>(T* image) {
    for (int64_t y = top; y < std::min(top + a.band_rows, a.height); ++y) {
      T* line = image + mask * a.out.stride[0] + y * a.out.stride[1];
      if (!rows.Covers(y)) {
        Clear(line, step, 0, a.width);
        continue;
      }
      const masks::Tap down = rows.At(y);
      if (lower.row == down.low && upper.row != down.low) std::swap(upper, lower);
      upper.Take(a, mask, down.low, columns);
      lower.Take(a, mask, down.high, columns);
      Clear(line, step, 0, columns.begin);
      for (int x = columns.begin; x < columns.end; ++x)
        line[x * step] = CastElement<T>(down.Blend(upper.pixels[x], lower.pixels[x]));
      Clear(line, step, columns.end, a.width);
    }
  });
}

}  // namespace

HostKernels MaskKernels() { return {{"paste_masks", PasteMasks}}; }

}  // namespace detfuse
