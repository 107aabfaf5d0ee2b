// The micro-kernel of the dense convs: a few rows of one matrix times a panel of another, in
// registers.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

/// What a step of depth holds, in the 32 bits of a lane. The integers of the left factor are 0 to
/// 255, and their sums are `i32`.
enum class Word {
  kFloat,
  kShorts,
  kBytes,        // Without VNNI, the sum of two neighbouring products must fit in 16 bits.
  kPairedBytes,  // So must that of those two and the same two of the next step, from an even step.
};

inline int ElementsIn(Word word) {
  return word == Word::kFloat ? 1 : word == Word::kShorts ? 2 : 4;
}

struct Tiling {
  int rows, vectors;  // Of sums.
  int64_t width;      // The filters in a panel.
  int64_t panels;
  int64_t block;  // The rows of a work item.
  Word word = Word::kFloat;
  /// Where few filters would leave lanes idle, each has this many, for as many floats of the left
  /// factor. A step of depth then takes all those.
  int together = 1;
};

/// For a product of `rows` by `filters`, with at most about `most_rows` in a block.
Tiling ChooseTiling(const Cpu& cpu, const Dim& rows, int64_t filters, int64_t most_rows,
                    Word word = Word::kFloat);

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
  Value panel;  // `width` words for each step of depth.
  Value depth;
  int64_t most_depth;
  int unroll;
  /// These are fetched a few lines at each step, so that memory works while the arithmetic does.
  std::vector<Stream> streams;
  bool ragged = false;  // Whether `unroll` may not divide the depth.
  /// If given, where each row starts. These replace `left` and `row_pitch`.
  Values rows = {};
  /// For paired bytes, the steps that would not fit and are zeros in the panel. Each is its number
  /// and its `width` words.
  Value strays = {}, stray_count = 0;
  /// If given, the sums go on in these.
  std::vector<Variable> sums = {};
};

/// The share of the next panel that one pass over this one fetches.
Stream ShareOfPanel(const Tiling& tiling, const Value& next, int64_t depth, const Value& pass);

/// `sum`, plus the products of each lane's two words.
Value Accumulate(Code& code, Word word, const Value& left, const Value& weights, const Value& sum);

/// The sums, row after row.
Values Multiply(Code& code, const Tiling& tiling, const Factors& factors);

/// The same for floats and a panel of one filter, with the lanes along the depth.
Values MultiplyByVector(Code& code, const Tiling& tiling, const Factors& factors);

}  // namespace detfuse::cpu
