// Prologues and epilogues: the loads, arithmetic and stores of a section.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

/// A run of a resize, a pad or a crop, read from its operand.
Value Sample(Code& code, const Access& load, const Run& run);

/// Where the run of an access lies, if it passes through a transposed block.
using Detours = absl::flat_hash_map<const Access*, Value>;

/// Computes one run, and returns its last value. A section that follows an anchor is `given` its
/// first.
Value EmitSection(Code& code, const Section& section, const Run& run,
                  const std::optional<Value>& given = {}, const Detours& detours = {});

/// A run of the anchor's map, loaded or computed by the prologue. Zeros unless `inside`.
Value ReadMap(Code& code, const Run& run, const Value& inside = true);

/// A rectangle of a section: vectors along `first`, at each of the indices along `second`.
struct Region {
  Values at;
  Span first, second;
  int64_t step = 1;  // Along `second`.
};

/// The work item's own, of at most `width` along `axis` and `height` along `second`.
Region TakeRegion(Code& code, const Shape& shape, int axis, int64_t width, int second,
                  int64_t height);

/// The anchor's value for a run, which lies this far along the region's two spans.
using Given = std::function<Value(const Run& run, const Value& first, const Value& second)>;

/// Computes a region. Operands that are contiguous along its second axis are transposed in blocks.
void EmitTileLoop(Code& code, const Section& section, const Region& region,
                  const Given& given = {});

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
