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

}  // namespace detfuse::cpu
