// The last few rows of a map, in a thread's cache: what a window needs as it moves down a strip.
#pragma once

#include "codegen/cpu/taps.h"

namespace detfuse::cpu {

/// Rows or columns, from `first` up to `end`.
struct Range {
  Value first, end;
};

/// Those of a conv's map that these of its result read. Some may be padding.
Range Reach(const Node& conv, const Slide& slide, const Range& results);
/// The most that so many results read.
int64_t MostReach(const Node& conv, int axis, int64_t results);

/// How a ring holds a conv's map, in floats. It has a row of zeros beside the map's own.
struct RingLayout {
  /// For strips of so many results. A planar ring keeps each channel's columns together, as an NCHW
  /// map does.
  RingLayout(const Node& conv, const Cpu& cpu, int64_t results, bool planar);

  int64_t floats() const { return SaturatingMul(rows + 1, row_pitch); }

  bool planar;
  int64_t rows, row_pitch, pixel_pitch, channel_pitch;
};

/// The most results past the end of a strip that a kernel may compute, and then drop.
inline constexpr int kOvershoot = 3;

class Ring : public RingLayout {
 public:
  /// `columns` are those of a strip of the result of the conv that reads it.
  Ring(Code& code, const Node& conv, const RingLayout& layout, const Range& columns);

  /// Of the map itself, which someone must write in each row.
  const Range& columns() const { return columns_; }
  /// The first channel of a pixel of the map.
  Value At(const Value& row, const Value& column) const;
  /// Likewise, or of the padding.
  Value Padded(const Value& row, const Value& column) const;

  /// Forgets every row, for a strip of other columns or a jump down the map.
  void Clear() const;
  /// Has `write(row)` add those that this row of results reads, and that it does not hold yet.
  void Fill(const Value& y, const std::function<void(const Value&)>& write) const;

 private:
  Code& code_;
  const Node& conv_;
  Value data_, next_row_;
  Slide y_;
  Value origin_;
  Range columns_;
};

}  // namespace detfuse::cpu
