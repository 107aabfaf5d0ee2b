// The CPU's hand-written RoIAlign: any strides, types and channel count, and every method and mode.
#pragma once

#include "runtime/cpu/kernel.h"
#include "runtime/device/roi_sampling.cuh"

namespace detfuse {

struct HostBoxes {
  HostOperand<2> boxes;
  HostOperand<1> batch;

  /// Returns the box's image.
  int64_t Load(int64_t r, roi::Method method, roi::Box& box) const;
};

inline float FromBits(int64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
void CountInvalidBox(int64_t counter_address);

/// A `HostKernel` with the arguments of `LaunchRoiAlign`. An item is a box.
void RoiAlignOnHost(const int64_t* arguments, int64_t r, std::byte* scratch);

}  // namespace detfuse
