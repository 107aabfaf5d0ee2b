// The constants of a Winograd conv, in the order in which its kernel reads them.
#pragma once

#include "codegen/cpu/winograd.h"

namespace detfuse::cpu {

/// The plain weights come first: panels of `width` filters, each ordered by channel and then by
/// tap. The other parts' offsets are in floats.
struct WinogradFilter {
  /// Only if `stored`. A panel is ordered by slice of the channels, point, phase and channel.
  int64_t transformed() const { return Floats(tile[0].taps * tile[1].taps); }
  /// For the `TileCheck`.
  int64_t scales() const {
    return transformed() + Floats(stored ? tile[0].pixels() * tile[1].pixels() : 0);
  }
  /// One for each channel.
  int64_t zeros() const { return scales() + filter.shape[1]; }
  int64_t size() const { return zeros() + filter.shape[1]; }

  /// The size of all panels, with this many weights for each filter and channel.
  int64_t Floats(int64_t planes) const;
  void Write(std::byte* to, int threads) const;

  Tensor filter;
  WinogradTile tile;
  int64_t width, slice;
  bool stored;
};

}  // namespace detfuse::cpu
