// The average of a bin's samples is a sum over rows and columns of the map, whose weights are the
// same for every channel. These hand-written kernels work them out once for each box.
#pragma once

#include "ops/roi_align_host.h"

namespace detfuse::cpu {

/// A box's record is 32-bit words: these fields; where the terms of each row of bins and then of
/// each column of bins start, and where the last end; then the terms, each an index and a weight.
enum BoxField {
  kLevel,
  kImage,
  kTop,  // The rows of the map that it reads.
  kBottom,
  kRegular,  // Whether each bin has `2 * ratio` terms along each axis.
  kBoxFields,
};

/// Up to this ratio, samples keep their own terms, so that most boxes are regular.
inline constexpr int kMaxRegularRatio = 2;
inline constexpr int kBoxesInItem = 32;

struct BoxWeighing {
  HostBoxes list;
  int64_t count, records, record_words, images, bins_y, bins_x, ratio, aligned, invalid_boxes,
      level_count;
  struct {
    int64_t height, width, scale_bits, least_area_bits;
  } levels[1];  // And the rest.
};

struct BoxOrdering {
  int64_t count, records, record_words, order;
};

/// `HostKernel`s with those arguments. The order, of 32-bit indices, goes down each map in turn.
void WeighBoxes(const int64_t* arguments, int64_t item, std::byte* scratch);
void OrderBoxes(const int64_t* arguments, int64_t item, std::byte* scratch);

}  // namespace detfuse::cpu
