// The parts that every generated kernel has: its arguments, its epilogue and its frame.
// Nothing that a user named goes into source, and float constants go in as bit patterns.
#pragma once

#include "ops/prebuilt.h"
#include "passes/schedule.h"

namespace detfuse {

class KernelSource {
 public:
  /// The kernel calls `epilogue(i, count, run)` for runs of at most `run` elements.
  KernelSource(const Schedule& schedule, int run) : schedule_(schedule), run_(run) {}

  /// C++ for the value of `dim`: a literal, or an argument.
  std::string Long(const Dim& dim);
  std::string Int(const Dim& dim);
  std::string Pointer(const View& view, bool writes);
  /// A `Map` for an operand of the anchor, which is contiguous along `axis` if it has lanes.
  std::string MapOf(const Access& access, int axis = 1);
  /// The anchor's `Window`.
  std::string WindowOfAnchor();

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
  std::string Transfer(const Access& access, bool writes, std::string_view array);
  std::string Epilogue();

  const Schedule& schedule_;
  int run_;
  std::vector<Dim> arguments_;
  std::string constants_, body_;
};

}  // namespace detfuse
