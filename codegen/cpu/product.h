// The micro-kernel of both convs: a few rows of one matrix times a panel of another, in registers.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

struct Tiling {
  int rows, vectors;  // Of sums.
  int64_t width;      // The filters in a panel.
  int64_t panels;
  int64_t block;  // The rows of a work item.
};

/// For a product of `rows` by `filters`, with at most about `most_rows` in a block.
Tiling ChooseTiling(const Cpu& cpu, const Dim& rows, int64_t filters, int64_t most_rows);

/// A distance between rows that holds `count` floats and one vector more, and spreads the rows
/// over the sets of the cache.
int64_t Pitch(const Cpu& cpu, int64_t count);

/// Cache lines that will be wanted soon, `pitch` elements apart.
struct Stream {
  Value first, pitch;
  int64_t lines;
};

struct Factors {
  Value left;  // Element (i, k) is at `i * row_pitch + k * depth_pitch`.
  int64_t row_pitch, depth_pitch;
  Value panel;  // `width` floats for each step of depth.
  Value depth;
  int64_t most_depth;
  int unroll;
  /// These are fetched a few lines at each step, so that memory works while the arithmetic does.
  std::vector<Stream> streams;
  bool ragged = false;  // Whether `unroll` may not divide the depth.
};

/// The share of the next panel that one pass over this one fetches.
Stream ShareOfPanel(const Tiling& tiling, const Value& next, int64_t depth, const Value& pass);

/// The sums, row after row.
Values Multiply(Code& code, const Tiling& tiling, const Factors& factors);

}  // namespace detfuse::cpu
