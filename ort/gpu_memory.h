// How ONNX Runtime allocates and copies the provider's tensors on a GPU.
#pragma once

#include <memory>

#include "ort/api.h"
#include "runtime/run_clock.h"

namespace detfuse::ort {

/// With the vendor of ONNX Runtime's CUDA provider, tensors pass between the two with no copy.
inline constexpr uint32_t kNvidia = 0x10de;

bool IsOnGpu(Ort::ConstValue value);

/// The machine's GPUs. None is opened before it is used.
class GpuMemory {
 public:
  /// It has no GPUs if there is no driver.
  GpuMemory();
  ~GpuMemory();
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;

  int count() const;
  std::string NameOf(int gpu) const;
  const OrtMemoryInfo* InfoOf(int gpu) const;

  /// What these make must go before this does.
  OrtAllocator* NewAllocator(const OrtMemoryInfo* info);
  static void DeleteAllocator(OrtAllocator* allocator);
  OrtDataTransferImpl* NewCopier();

  /// Between the host and a GPU, in the order of `stream`. It returns when it is done.
  void Copy(Ort::ConstValue from, void* to, int gpu, void* stream);

  /// A copy of a tensor, for work on `stream`. It may be dropped once that work is queued.
  std::shared_ptr<void> Upload(Ort::ConstValue value, int gpu, void* stream);

  /// By these counts, the allocators free the blocks that runs no longer need.
  void CountRun(RunClock::Hand& part);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace detfuse::ort
