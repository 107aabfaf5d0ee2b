// One run's tensors, and the copies of them that it needs.
#pragma once

#include <list>
#include <map>
#include <optional>

#include "ort/gpu_memory.h"

namespace detfuse::ort {

/// What the kernels of one session share.
struct Site {
  std::optional<int> gpu;  // An ordinal.
  GpuMemory& memory;
  int threads;
  Ort::SessionOptions options;
  const OrtLogger* logger;

  void Log(OrtLoggingLevel level, const std::string& message) const;
};

/// An input or output of a fused node.
struct Slot {
  size_t index;
  bool channels_last;
};

std::vector<int64_t> ShapeOf(Ort::ConstValue value);
std::string_view BytesOf(Ort::ConstValue value);
/// Whether a host tensor has a NaN, an infinity, or a number past 2^100 that may soon be one.
bool HasExtremes(Ort::ConstValue value);

class Call {
 public:
  Call(Ort::KernelContext context, const Site& site)
      : context(context), stream(site.gpu ? context.GetGPUComputeStream() : nullptr), site_(site) {}

  Ort::ConstValue Input(size_t index) const;
  /// Puts a copy, on the plan's device, in an input's place.
  Ort::ConstValue Detach(size_t index);
  /// An input on the host, in ONNX's layout.
  Ort::ConstValue Fetch(Slot slot);
  /// The reverse, for an output.
  void Store(Slot slot, Ort::Value value);

  /// Memory on the plan's device, for an output whose shape only the run will tell.
  void* Reserve(const Ints& shape, size_t element_bytes);
  /// Makes the output of the leading corner of such memory.
  void StoreCorner(Slot slot, const void* memory, Ints room, Ints shape, size_t element_bytes);

  const Ort::KernelContext context;
  void* const stream;

 private:
  const Site& site_;
  std::map<size_t, Ort::Value> copies_;
  std::list<Ort::Value> fetched_, reserved_;
};

}  // namespace detfuse::ort
