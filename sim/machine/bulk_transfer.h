// A bulk copy between global and shared memory that has been started and has yet to move its data.
#pragma once

#include <cstring>
#include <vector>

#include "sim/machine/memory.h"

namespace sim {

inline constexpr uint32_t kChunkBytes = 16;

/// Where a swizzle of `span` bytes (16 for none) puts the chunk at a shared address.
inline uint32_t Swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - kChunkBytes));
}

struct BulkTransfer {
  /// The part of one chunk of shared memory that lies inside the tensor. A load zeroes the rest.
  struct Piece {
    std::byte* global;
    uint32_t offset, bytes;
  };

  void Load(std::byte* shared) const {
    std::memset(shared + offset, 0xff, bytes);  // Memory is inverted.
    for (const Piece& piece : pieces) std::memcpy(shared + piece.offset, piece.global, piece.bytes);
  }
  void Store(const std::byte* shared) const {
    for (const Piece& piece : pieces) std::memcpy(piece.global, shared + piece.offset, piece.bytes);
  }

  int line = 0;
  uint32_t offset = 0, bytes = 0;  // In shared memory.
  std::vector<Piece> pieces;
};

}  // namespace sim
