#include "ort/gpu_memory.h"

namespace detfuse::ort {

namespace {

void* HandleOf(OrtSyncStream* stream) {
  return stream ? Ort::GetApi().SyncStream_GetHandle(stream) : nullptr;
}

bool IsHost(const OrtMemoryDevice* device) {
  const OrtEpApi& api = *Ort::GetApi().GetEpApi();
  return api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         api.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

std::optional<int> GpuOf(const OrtMemoryDevice* device) {
  const OrtEpApi& api = *Ort::GetApi().GetEpApi();
  if (IsHost(device) || api.MemoryDevice_GetVendorId(device) != kNvidia) return std::nullopt;
  return api.MemoryDevice_GetDeviceId(device);
}

std::optional<int> GpuOf(const OrtValue* value) {
  return GpuOf(Ort::GetEpApi().Value_GetMemoryDevice(value));
}

// Freeing waits for the GPU, so blocks are kept for reuse. ONNX Runtime frees a tensor while its
// readers are still queued, so a block serves only the stream that it served before.
class Allocator : public OrtAllocator {
 public:
  Allocator(GpuMemory& owner, int ordinal)
      : OrtAllocator{kApiVersion}, owner_(owner), ordinal_(ordinal) {
    Alloc = Reserve = [](OrtAllocator* self, size_t bytes) {
      return static_cast<Allocator*>(self)->Take(bytes, nullptr);
    };
    AllocOnStream = [](OrtAllocator* self, size_t bytes, OrtSyncStream* stream) {
      return static_cast<Allocator*>(self)->Take(bytes, HandleOf(stream));
    };
    Free = [](OrtAllocator* self, void* memory) { static_cast<Allocator*>(self)->Keep(memory); };
    Info = [](const OrtAllocator* self) {
      const auto& allocator = *static_cast<const Allocator*>(self);
      return allocator.owner_.InfoOf(allocator.ordinal_);
    };
  }

  // Null if there is no memory.
  void* Take(size_t bytes, void* handle) noexcept try {
    if (bytes == 0) return nullptr;
    const auto stream = reinterpret_cast<uintptr_t>(handle);
    const std::lock_guard lock(mutex_);
    const RunClock clock = owner_.ReadClock();
    if (std::exchange(horizon_, clock.horizon()) != clock.horizon())
      std::erase_if(idle_, [&](const auto& entry) { return entry.second.needed_at < horizon_; });
    auto found = idle_.lower_bound({stream, bytes});
    if (found == idle_.end() || found->first.first != stream || found->first.second / 2 > bytes)
      found = idle_.emplace(std::pair(stream, bytes), Block{Allocate(bytes)});
    found->second.needed_at = clock.now();
    void* memory = found->second.memory.get();
    used_ += found->first.second;
    peak_ = std::max(peak_, used_);
    lent_.emplace(memory, idle_.extract(found));
    return memory;
  } catch (const std::exception&) {
    return nullptr;
  }

 private:
  struct Block {
    DeviceMemory memory;
    int64_t needed_at = 0;
  };
  using Blocks = std::multimap<std::pair<uintptr_t, size_t>, Block>;  // By stream and size.

  // Sizes vary from image to image, so blocks that no longer fit must not pile up.
  DeviceMemory Allocate(size_t bytes) {
    const std::shared_ptr<Gpu> gpu = owner_.Open(ordinal_);
    size_t kept = 0;
    for (const auto& [key, block] : idle_) kept += key.second;
    if (kept <= 2 * peak_) {
      if (StatusOr<DeviceMemory> block = gpu->Allocate(bytes); block.ok()) return *block;
    }
    idle_.clear();
    return OrThrow(gpu->Allocate(bytes));
  }

  void Keep(void* memory) {
    const std::lock_guard lock(mutex_);
    if (auto entry = lent_.extract(memory)) {
      used_ -= entry.mapped().key().second;
      idle_.insert(std::move(entry.mapped()));
    }
  }

  GpuMemory& owner_;
  const int ordinal_;
  std::mutex mutex_;
  Blocks idle_;
  std::map<void*, Blocks::node_type> lent_;
  size_t used_ = 0, peak_ = 0;
  int64_t horizon_ = 0;  // When stale blocks were last freed.
};

class Copier : public OrtDataTransferImpl {
 public:
  explicit Copier(GpuMemory& owner) : OrtDataTransferImpl{kApiVersion}, owner_(owner) {
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<Copier*>(self); };
    CanCopy = [](const OrtDataTransferImpl*, const OrtMemoryDevice* from,
                 const OrtMemoryDevice* to) noexcept {
      return GpuOf(from) ? GpuOf(to) == GpuOf(from) || IsHost(to) : IsHost(from) && GpuOf(to);
    };
    CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to,
                     OrtSyncStream** streams, size_t count) noexcept {
      return Catch([&] {
        for (size_t i = 0; i < count; ++i) {
          static_cast<Copier*>(self)->owner_.Copy(Ort::ConstValue(from[i]),
                                                  Ort::UnownedValue(to[i]),
                                                  HandleOf(streams ? streams[i] : nullptr));
        }
      });
    };
  }

 private:
  GpuMemory& owner_;
};

}  // namespace

bool IsOnGpu(Ort::ConstValue value) { return GpuOf(value).has_value(); }

GpuMemory::GpuMemory() {
  const StatusOr<Driver> driver = OpenCudaDriver();
  if (!driver.ok()) return;
  driver_ = *driver;
  gpus_ = ListGpus(*driver).value_or(std::vector<GpuInfo>());
  for (int ordinal = 0; ordinal < count(); ++ordinal) {
    infos_.emplace_back("Cuda", OrtMemoryInfoDeviceType_GPU, kNvidia, ordinal,
                        OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator);
    staging_.push_back(std::make_shared<Allocator>(*this, ordinal));
  }
}

std::shared_ptr<Gpu> GpuMemory::Open(int gpu) {
  const std::lock_guard lock(mutex_);
  if (!opened_[gpu]) opened_[gpu] = OrThrow(Gpu::Open(driver_, gpus_.at(gpu)));
  return opened_[gpu];
}

RunClock GpuMemory::ReadClock() {
  const std::lock_guard lock(mutex_);
  return clock_;
}

OrtAllocator* GpuMemory::NewAllocator(const OrtMemoryInfo* info) {
  return new Allocator(*this, Ort::ConstMemoryInfo(info).GetDeviceId());
}

void GpuMemory::DeleteAllocator(OrtAllocator* allocator) {
  delete static_cast<Allocator*>(allocator);
}

void GpuMemory::Copy(Ort::ConstValue from, Ort::UnownedValue to, void* handle) {
  const size_t bytes = from.GetTensorSizeInBytes();
  if (bytes == 0) return;
  const auto* read = static_cast<const std::byte*>(from.GetTensorRawData());
  auto* written = static_cast<std::byte*>(to.GetTensorMutableRawData());
  const std::optional<int> source = GpuOf(from), target = GpuOf(to);
  if (!source && !target) {
    std::copy_n(read, bytes, written);
    return;
  }
  const std::shared_ptr<Gpu> gpu = Open(source ? *source : *target);
  const Gpu::Scope scope(*gpu);
  const auto stream = static_cast<cu::Stream>(handle);
  OrThrow(driver_.Check(
      !source   ? driver_.cuMemcpyHtoDAsync_v2(AddressOf(written), read, bytes, stream)
      : !target ? driver_.cuMemcpyDtoHAsync_v2(written, AddressOf(read), bytes, stream)
                : driver_.cuMemcpyDtoDAsync_v2(AddressOf(written), AddressOf(read), bytes, stream),
      "copying a tensor"));
  if (!source || !target || !stream) OrThrow(gpu->Synchronize(stream));
}

void GpuMemory::CopyOn(int gpu, const std::byte* from, std::byte* to, size_t bytes, void* stream) {
  const std::shared_ptr<Gpu> opened = Open(gpu);
  const Gpu::Scope scope(*opened);
  OrThrow(driver_.Check(driver_.cuMemcpyDtoDAsync_v2(AddressOf(to), AddressOf(from), bytes,
                                                     static_cast<cu::Stream>(stream)),
                        "copying a tensor"));
}

Ort::Value GpuMemory::NewTensor(ONNXTensorElementDataType type, const Ints& shape, size_t bytes,
                                int gpu, void* stream) {
  auto* allocator = static_cast<Allocator*>(staging_[gpu].get());
  void* data = allocator->Take(bytes, stream);
  if (!data && bytes > 0)
    throw std::runtime_error(Cat(NameOf(gpu), " has no ", bytes, " bytes free"));
  return Ort::Value::CreateTensor(allocator, data, bytes, shape.data(), shape.size(), type);
}

void GpuMemory::CountRun(RunClock::Hand& part) {
  const std::lock_guard lock(mutex_);
  clock_.CountRun(part);
}

OrtDataTransferImpl* GpuMemory::NewCopier() { return count() == 0 ? nullptr : new Copier(*this); }

}  // namespace detfuse::ort
