// How ONNX Runtime allocates and copies the provider's tensors on a GPU.
#pragma once

#include <mutex>

#include "ort/api.h"
#include "runtime/cuda/gpu.h"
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

  int count() const { return gpus_.size(); }
  std::string NameOf(int gpu) const { return gpus_[gpu].name; }
  const OrtMemoryInfo* InfoOf(int gpu) const { return infos_[gpu]; }
  std::shared_ptr<Gpu> Open(int gpu);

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
  RunClock ReadClock();

 private:
  Driver driver_;
  std::vector<GpuInfo> gpus_;
  std::vector<Ort::MemoryInfo> infos_;
  std::mutex mutex_;
  RunClock clock_;
  std::map<int, std::shared_ptr<Gpu>> opened_;
  std::vector<std::shared_ptr<OrtAllocator>> staging_;
};

}  // namespace detfuse::ort
