// A bin's samples weigh rows and columns of the map, and in the same way for every channel.
// These hand-written kernels work them out once for each box.
#pragma once

#include "runtime/cpu/roi_align.h"

namespace detfuse::cpu {

/// A box's record is 32-bit words: these fields; where the terms of each row of bins and then of
/// each column of bins start, and where the last end; then the terms, each an index and a weight.
/// RoIPool's have no weight. A rotated box's are its samples along its own axes, each a bin and a
/// position.
enum BoxField {
  kLevel,
  kImage,
  kTop,  // The rows and columns of the map that it reads.
  kBottom,
  kLeft,
  kRight,
  kRegular,   // Whether each bin has `2 * ratio` terms along each axis.
  kRowTerms,  // Those of a bin whose samples are all on the map, unless they are merged.
  kColumnTerms,
  kCentreY,  // These are floats, and only a rotated box has them.
  kCentreX,
  kSine,
  kCosine,
  kShare,
  kBoxFields,
};

/// Up to this ratio, samples keep their own terms, so that most boxes are regular.
inline constexpr int kMaxRegularRatio = 2;
inline constexpr int kBoxesInItem = 32;

/// Samples of an average that share a pixel then share a term.
inline bool MergesTerms(int64_t ratio, roi::Mode mode) {
  return mode == roi::Mode::kAverage && (ratio == 0 || ratio > kMaxRegularRatio);
}

/// Each level's height, width, and the bits of its scale and its least area follow.
struct BoxWeighing {
  HostBoxes list;
  int64_t count, records, record_words, images, bins_y, bins_x, ratio, aligned, mode, method,
      angle_scale_bits, drops_negative_areas, invalid_boxes, levels;
};

struct BoxOrdering {
  int64_t count, records, record_words, order;
};

/// `HostKernel`s with those arguments. The order, of 32-bit indices, goes down each map in turn.
void WeighBoxes(const int64_t* arguments, int64_t item, std::byte* scratch);
void OrderBoxes(const int64_t* arguments, int64_t item, std::byte* scratch);

}  // namespace detfuse::cpu
