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

  /// Between any two places, in the order of `stream`. It waits unless it stays on a GPU's stream,
  /// since the host's memory may be reused at once.
  void Copy(Ort::ConstValue from, Ort::UnownedValue to, void* stream);

  /// Within one GPU. It only queues the copy.
  void CopyOn(int gpu, const std::byte* from, std::byte* to, size_t bytes, void* stream);

  /// A new tensor on a GPU, for work on `stream`. It may be dropped once that work is queued.
  Ort::Value NewTensor(ONNXTensorElementDataType type, const Ints& shape, size_t bytes, int gpu,
                       void* stream);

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
