// What every CPU kernel has: its arguments, its work item, its thread's scratch memory, and loads
// and stores of runs. Nothing that a user named goes into its text.
#pragma once

#include "base/lists.h"
#include "codegen/cpu/backend.h"
#include "codegen/cpu/function.h"
#include "codegen/families.h"
#include "runtime/cpu/kernel.h"

namespace detfuse::cpu {

inline constexpr int kLineFloats = 16;  // In a line of the cache.

/// A view's address and strides.
struct Memory {
  Value base;
  DType dtype;
  Values strides;
};

Value AddressOf(const Memory& memory, const Values& at);

/// One vector of elements: those from `at` on, `step` apart along `axis`, that `mask` wants.
struct Run {
  Values at;
  int axis;
  Value mask = true;
  int64_t step = 1;
};

/// A stretch of an axis. `whole` promises that `count` is a multiple of the lanes.
struct Span {
  int axis;
  Value count;
  bool whole = false;
};

/// One of the equal spans of an axis, of which the last may be short.
struct Chunk : Span {
  Value start;
};

class Code : public Function {
 public:
  Code(const Schedule& schedule, const Allocator& allocator, const Cpu& cpu, int lanes);

  Schedule schedule;  // In a chain, that of the stage being written.
  const Allocator& allocator;
  const Cpu cpu;
  const int lanes;

  /// A constant, or an argument.
  Value Size(const Dim& dim);
  Values Sizes(const Shape& dims) { return ListOf(dims, std::bind_front(&Code::Size, this)); }
  /// `table[index]`.
  Value Lookup(const Shape& table, const Value& index);
  Value Pointer(const Value& address, std::string_view element);

  /// Takes the fastest-changing index component off the work item's number, and leaves the rest in
  /// `item`.
  Value TakeComponent(const Dim& extent);
  /// Likewise, for a component that counts the chunks of an axis.
  Chunk TakeChunk(int axis, const Dim& extent, int64_t size) {
    return ChunkAt(axis, extent, size, TakeComponent(CeilDiv(extent, size)));
  }
  Value item;

  /// Memory of the thread's own.
  Value Scratch(const Dim& count, std::string_view element = "float");
  /// Runs `fill` unless the thread's last work item in this launch had the same `key`.
  void Once(const Value& key, const std::function<void()>& fill);
  /// The `i64`s that start as 0 in each launch. `Once` uses the first.
  Value header() { return Named("%scratch", "ptr", "i64"); }

  /// The access's lanes, if it has any, run along `axis`.
  Memory MemoryOf(const Access& access, int axis);
  /// Whether the sections may treat their last two axes as one. If so, it adds what they need for
  /// that to the guard.
  bool Flattens();

  /// Of the first `count` lanes.
  Value Mask(const Value& count);
  Value Splat(double value) { return Typed(value, "float", lanes); }
  /// `body(offset, mask)` for each vector of `span`.
  void ForEachRun(const Span& span, const std::function<void(const Value&, const Value&)>& body);
  /// Chunk `index` of an axis, where each has `size` elements.
  Chunk ChunkAt(int axis, const Dim& extent, int64_t size, const Value& index);

  /// Zeros where the mask or `inside` is false.
  Value Read(const Memory& memory, const Run& run, const Value& inside = true);
  void Write(const Memory& memory, const Run& run, const Value& wide);
  /// A square of vectors along `first`, one for each index of `second`, for floats that are
  /// contiguous along `second`. Neither span is longer than a vector.
  Values ReadBlock(const Memory& memory, const Values& at, const Span& first, const Span& second);
  void WriteBlock(const Memory& memory, const Values& at, const Span& first, const Span& second,
                  Values block);

  /// Launches a hand-written kernel before this one.
  void Prepare(const std::string& entry, const Dim& items, Shape arguments);
  /// Those, and this one. The number of its work items is the product of the extents of the
  /// components taken.
  std::vector<Kernel> Finish();

 private:
  Values Transpose(Values block);

  std::vector<Dim> arguments_;
  absl::flat_hash_map<Dim, Value> loaded_;
  Dim items_ = 1, scratch_bytes_ = kScratchHeaderBytes;
  std::vector<Condition> guard_;
  std::vector<Kernel> kernels_;
};

/// `at`, moved along one axis.
inline Values Moved(Values at, int axis, const Value& by) {
  at[axis] = at[axis] + by;
  return at;
}

}  // namespace detfuse::cpu
