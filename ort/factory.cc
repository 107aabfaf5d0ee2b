// What ONNX Runtime finds when it registers the library: the devices, and a provider for each.
#include <algorithm>
#include <span>

#include "ort/gpu_memory.h"
#include "ort/provider.h"

namespace detfuse::ort {
namespace {

using Hardware = std::span<const OrtHardwareDevice* const>;

// It makes no streams. A session has one kind for all GPUs, and with ONNX Runtime's CUDA provider
// that must be its own. Without that provider, work goes to the default stream.
class Factory : public OrtEpFactory {
 public:
  Factory() : OrtEpFactory{kApiVersion} {
    GetName = GetVendor = [](const OrtEpFactory*) noexcept -> const char* { return kName; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return DETFUSE_VERSION; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                             size_t count, OrtEpDevice** devices, size_t room,
                             size_t* made) noexcept {
      return Catch([&] { *made = Of(self).ListDevices({hardware, count}, {devices, room}); });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*,
                  const OrtKeyValuePairs* const* metadata, size_t count,
                  const OrtSessionOptions* session, const OrtLogger* logger,
                  OrtEp** provider) noexcept {
      return Catch([&] {
        if (count != 1) throw std::invalid_argument(Cat("a session takes one device, not ", count));
        *provider = NewProvider(session, GpuOf(metadata[0]), Of(self).gpus_, logger);
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { DeleteProvider(provider); };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return Catch([&] { *allocator = info ? Of(self).gpus_.NewAllocator(info) : nullptr; });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
      GpuMemory::DeleteAllocator(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** copier) noexcept {
      return Catch([&] { *copier = Of(self).gpus_.NewCopier(); });
    };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    CreateSyncStreamForDevice = [](OrtEpFactory*, const OrtMemoryDevice*, const OrtKeyValuePairs*,
                                   OrtSyncStreamImpl** stream) noexcept -> OrtStatus* {
      *stream = nullptr;
      return nullptr;
    };
  }

 private:
  static constexpr std::string_view kCuda = "cuda:";

  static Factory& Of(OrtEpFactory* self) { return *static_cast<Factory*>(self); }

  static std::optional<int> GpuOf(const OrtKeyValuePairs* metadata) {
    const std::string device = Ort::ConstKeyValuePairs(metadata).GetValue("device");
    if (!device.starts_with(kCuda)) return std::nullopt;
    return std::stoi(device.substr(kCuda.size()));
  }

  // The GPUs are the driver's. In a container ONNX Runtime may see none, and the CPU stands in.
  size_t ListDevices(Hardware hardware, std::span<OrtEpDevice*> devices) {
    std::vector<Ort::ConstHardwareDevice> cpus, gpus;
    for (const OrtHardwareDevice* raw : hardware) {
      const Ort::ConstHardwareDevice device(raw);
      if (device.Type() == OrtHardwareDeviceType_CPU) cpus.push_back(device);
      if (device.Type() == OrtHardwareDeviceType_GPU && device.VendorId() == kNvidia)
        gpus.push_back(device);
    }
    if (cpus.empty() || devices.empty()) return 0;
    using Pairs = std::unordered_map<std::string, std::string>;
    const Ort::KeyValuePairs cpu(Pairs{{"device", "cpu"}});
    devices[0] = Ort::EpDevice(*this, cpus[0], cpu.GetConst()).release();
    const size_t count = std::min<size_t>(gpus_.count(), devices.size() - 1);
    for (size_t i = 0; i < count; ++i) {
      const Ort::KeyValuePairs metadata(
          Pairs{{"device", Cat(kCuda, i)}, {"name", gpus_.NameOf(i)}});
      devices[i + 1] =
          Ort::EpDevice(*this, i < gpus.size() ? gpus[i] : cpus[0], metadata.GetConst()).release();
      Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(devices[i + 1], gpus_.InfoOf(i)));
    }
    return count + 1;
  }

  GpuMemory gpus_;
};

}  // namespace
}  // namespace detfuse::ort

extern "C" [[gnu::visibility("default")]] OrtStatus* CreateEpFactories(const char*,
                                                                       const OrtApiBase* base,
                                                                       const OrtLogger*,
                                                                       OrtEpFactory** factories,
                                                                       size_t room, size_t* made) {
  const OrtApi* api = base->GetApi(detfuse::ort::kApiVersion);
  if (api == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "detfuse needs ONNX Runtime 1.24 or later");
  Ort::InitApi(api);
  *made = 0;
  return detfuse::ort::Catch([&] {
    if (room > 0) factories[(*made)++] = new detfuse::ort::Factory;
  });
}

extern "C" [[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<detfuse::ort::Factory*>(factory);
  return nullptr;
}
