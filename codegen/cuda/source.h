// The parts that every generated kernel has: its arguments, its constants and its frame.
// Nothing that a user named goes into source, and float constants go in as bit patterns.
#pragma once

#include "codegen/cuda/arguments.h"
#include "ops/prebuilt.h"

namespace detfuse {

/// One digit of a flat index, which adds `digit * weight` to a coordinate.
struct Digit {
  int axis;
  Dim extent, weight;
};

/// How many indices `digits` spell.
Dim CountIndices(const std::vector<Digit>& digits);

class KernelSource : public Arguments {
 public:
  /// The kernel calls `epilogue(i, count, run)` for runs of at most `run` elements.
  KernelSource(const Schedule& schedule, int run) : schedule_(schedule), run_(run) {}

  /// A `Map` for an operand of the anchor, which is contiguous along `axis` if it has lanes.
  std::string MapOf(const Access& access, int axis = 1);
  /// The anchor's `Window`.
  std::string WindowOfAnchor();
  /// A function `(i, count, run)` that loads runs of the anchor's map, or computes its prologue.
  std::string ReadMap();
  /// What a conv reads its map through, as window.cuh describes.
  std::string ConvSource();
  /// Statements that take `digits`, the fastest first, off `index` and add them to `i`.
  std::string TakeDigits(const std::vector<Digit>& digits);

  /// Adds a constant to the struct `P`.
  void Define(std::string_view name, int64_t value);
  /// Adds a line to the kernel's body.
  template <class... Parts>
  void Line(const Parts&... parts) {
    body_ += Cat("  ", parts..., "\n");
  }

  /// `header` is the one in `device/` that the body needs.
  Kernel Finish(std::string_view header, const Dim& blocks, int threads, int shared_bytes = 0);

 private:
  std::string Epilogue();

  const Schedule& schedule_;
  int run_;
  std::string constants_, functions_, body_;
};

}  // namespace detfuse
