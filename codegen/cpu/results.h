// How a conv's sums reach its epilogue.
#pragma once

#include "codegen/cpu/section.h"

namespace detfuse::cpu {

/// Takes an anchor's vectors of channels to its epilogue. Where that reads and writes the same
/// vectors it runs at once, in registers. Otherwise they wait in an accumulator tile in the
/// thread's cache until a row can be finished in blocks.
class Results {
 public:
  /// The tile has `width` channels for each of `slots` pixels.
  Results(Code& code, const Dim& slots, int64_t width);

  bool direct() const { return direct_; }
  /// Where a vector waits. Until then, the anchor may use the tile for partial sums.
  Value At(const Value& slot, const Value& column) const {
    return accumulators_ + (slot * width_ + column);
  }
  void Put(const Run& run, const Value& slot, const Value& column, const Value& value) const;
  /// Finishes the pixels from `slot` on, and the channels from column 0 on.
  void Flush(const Region& region, const Value& slot) const;

 private:
  Code& code_;
  int64_t width_;
  bool direct_;
  Value accumulators_;
};

}  // namespace detfuse::cpu
