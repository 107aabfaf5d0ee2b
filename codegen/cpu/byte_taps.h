// Copies what lies under the taps of an integer conv. The copy is unsigned, so a signed map and its
// zero point both gain 128. Padding is the zero point.
#pragma once

#include "codegen/cpu/product.h"
#include "codegen/cpu/taps.h"

namespace detfuse::cpu {

class ByteTaps {
 public:
  ByteTaps(Code& code, Word word, const Value& group);

  /// The zero point of the copy, as an `i32`.
  Value Zero() const { return Cast("zext", zero_, "i32"); }

  /// For a map whose channels are contiguous. Each pixel has a row, `pitch` words after the last.
  void CopyByChannel(const Segment& segment, const Value& to, int64_t pitch) const;
  /// For any other. Each word of depth has a row of pixels, of which one vector more may be
  /// written.
  void CopyByPixel(const Segment& segment, const Value& to, int64_t pitch) const;

  /// The sum of a pixel's bytes, whose words lie in a row.
  Value SumRow(const Value& row) const;
  /// Those of a vector of pixels, whose words lie `pitch` apart.
  Value SumColumns(const Value& first, int64_t pitch) const;

 private:
  /// Ones for the bytes of these words that lie within the depth.
  Value Ones(const Value& word) const;
  Value Unsigned(const Value& stored) const;

  Code& code_;
  const Node& conv_ = *code_.schedule.anchor;
  const Ints& filter_ = conv_.operands[1]->value.shape;
  const Slide y_{code_, WindowOf(conv_)[0]}, x_{code_, WindowOf(conv_)[1]};
  const Memory map_ = code_.MemoryOf(code_.schedule.map(), 1);
  const int64_t depth_ = filter_[1] * filter_[2] * filter_[3];  // In elements.
  const int each_;                                              // Elements in a word.
  const Value first_channel_;
  Value zero_;
};

}  // namespace detfuse::cpu
