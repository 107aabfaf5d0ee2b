// The parts that every generated kernel has: its arguments, its constants and its frame.
// Nothing that a user named goes into source, and float constants go in as bit patterns.
#pragma once

#include "codegen/cuda/arguments.h"
#include "codegen/families.h"
#include "ops/window.h"

namespace detfuse {

/// One component of a flat index, which adds its value times `weight` to a coordinate.
struct IndexComponent {
  int axis;
  Dim extent, weight;
};

/// The product of their extents.
Dim CountIndices(const std::vector<IndexComponent>& components);

/// Where a conv whose depth is split leaves its sums: a channels-last f32 result for each split.
struct Splits {
  int count = 1;
  Dim address = 0;

  static Shape Strides(const Shape& result) {
    return DenseStrides({result[0], RoundUp(result[1], kMaxLanes), result[2], result[3]},
                        Layout::kChannelsLast);
  }
};

class KernelSource : public Arguments {
 public:
  /// The kernel calls `epilogue(i, count, run)` for runs of at most `run` elements.
  KernelSource(const Schedule& schedule, int run) : schedule_(schedule), run_(run) {}

  /// A `Map` for an operand of the anchor, which is contiguous along `axis` if it has lanes.
  std::string MapOf(const Access& access, int axis = 1);
  /// A `Window`.
  std::string Print(const Window& window);
  /// The `Map` in which split s of image n is image `s * images + n`.
  std::string MapOf(const Splits& splits);
  /// A function `(i, count, run)` that runs the epilogue of the conv before this one on runs of
  /// two, and leaves this one's map in `run`.
  std::string EpilogueBefore(const Schedule& before);
  /// A function `(i, count, run)` that loads runs of the anchor's map, or computes its prologue.
  std::string ReadMap();
  /// What a conv reads its map through, as window.cuh describes.
  std::string ConvSource();
  /// Statements that take `components`, the fastest first, off `index` and add them to `i`.
  std::string TakeComponents(const std::vector<IndexComponent>& components);

  /// Adds a constant to the struct `P`.
  void Define(std::string_view name, int64_t value);
  /// Adds a declaration to it.
  void Declare(std::string_view member) { constants_ += member; }
  /// Defines `kSplits`. With more than one, `epilogue` only stores the sums.
  void LeaveSumsIn(const Splits& splits);
  /// Adds a line to the kernel's body.
  template <class... Parts>
  void Line(const Parts&... parts) {
    body_ += Cat("  ", parts..., "\n");
  }

  /// Asks for registers to suit this many blocks on a multiprocessor. Left to choose, ptxas may
  /// spill to fit one more.
  void ExpectResident(int blocks) { resident_ = blocks; }
  /// Adds to the kernel's parameter `descriptors`.
  void AddDescriptor(TmaDescriptor descriptor) { descriptors_.push_back(std::move(descriptor)); }

  /// `header` is the one in `device/` that the body needs, and `role` is as in `Kernel`.
  Kernel Finish(std::string_view header, const Dim& blocks, int threads, int shared_bytes = 0,
                const std::string& role = "");

 private:
  std::string Epilogue();

  const Schedule& schedule_;
  int run_, resident_ = 0;
  std::string constants_, functions_, body_;
  std::string store_sums_;  // In place of the epilogue.
  std::vector<TmaDescriptor> descriptors_;
};

}  // namespace detfuse
