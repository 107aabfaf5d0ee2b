// Tells whether Winograd may compute a tile. Its transforms mix all of a tile's pixels, so each
// result errs by a share of the whole tile's norm. That is harmless only if the norm of the
// result's own window is not much less.
#pragma once

#include <bit>

#include "codegen/cpu/code.h"
#include "codegen/cpu/winograd.h"

namespace detfuse::cpu {

/// Writes a scale for each channel, which says how much its values count towards a norm: its
/// largest weight, beside the other channels'. `filter` has `planes` of `channels` by `width`,
/// which is a multiple of 4.
void ScaleChannels(const float* filter, int64_t planes, int64_t channels, int64_t width,
                   float* scales);

/// For the tiles of one row, which are taken from left to right.
struct TileCheck {
  /// `read(i, j, c, mask)` gives channels from `c` on, of the tile's pixel in row i and column j.
  using Reader = std::function<Value(const Value&, const Value&, const Value&, const Value&)>;

  /// Whether tile `t` passes. Only `rows` by `columns` of its results exist. One that is not
  /// finite fails, as does one whose norm is 0 or too near to the ends of fp32's range.
  Value Passes(const Value& t, const Reader& read, const Value& rows, const Value& columns) const;

  Code& code;
  WinogradTile tile;
  int64_t channels;
  Value scales;
  int64_t most_tiles;
  /// The squared norm of each pixel in the row of tiles. A column is a vector that ends in zeros.
  int height = std::max<int>(std::bit_ceil<unsigned>(tile[0].pixels()), 4);
  Value energies = code.Scratch(most_tiles * tile[1].pixels() * height);
};

}  // namespace detfuse::cpu
