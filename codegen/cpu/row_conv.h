// One row of a strip of a conv, dense or depthwise, plain or transposed.
#pragma once

#include "codegen/cpu/product.h"
#include "codegen/cpu/ring.h"

namespace detfuse::cpu {

/// Its rows are the results of a pass, whose sums are in registers together.
Tiling TilingOf(const Node& conv, const Cpu& cpu, bool planar);

/// Whether `EmitRow` can read a schedule's map where it lies.
bool ReadsInPlace(const Schedule& schedule);

struct Row {
  Value n, y;
  Range columns;
  int64_t most_columns;
  const Ring* from;  // Null to read the map in place.
  const Ring* to;    // If the epilogue's last value is for the next stage.
  bool fetches;      // Whether its map comes from memory, and so is worth asking for early.
};

/// Of the code's schedule.
void EmitRow(Code& code, const Row& row);

}  // namespace detfuse::cpu
