// Stands in for ONNX Runtime's CUDA provider on the simulator. It claims no node, and gives the
// session non-blocking streams on the first GPU.
#include <atomic>

#include "ort/gpu_memory.h"

extern "C" {
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxPushCurrent_v2(void*);
int cuCtxPopCurrent_v2(void**);
int cuStreamCreate(void**, unsigned);
int cuStreamDestroy_v2(void*);
int cuStreamSynchronize(void*);
int cuGetErrorString(int, const char**);

[[gnu::visibility("default")]] std::atomic<int> streams_made = 0;
}

namespace detfuse::ort {
namespace {

constexpr char kStreams[] = "streams";

struct Current {
  Current() {
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxPushCurrent_v2(context);
  }
  ~Current() { cuCtxPopCurrent_v2(&context); }
  void* context = nullptr;
};

OrtStatus* Wait(void* stream) noexcept {
  const char* failure = nullptr;
  const Current current;
  const int result = cuStreamSynchronize(stream);
  cuGetErrorString(result, &failure);
  return result == 0 ? nullptr : Ort::GetApi().CreateStatus(ORT_FAIL, failure);
}

struct Notification : OrtSyncNotificationImpl {
  explicit Notification(void* handle) : OrtSyncNotificationImpl{kApiVersion}, stream(handle) {
    Release = [](OrtSyncNotificationImpl* self) noexcept {
      delete static_cast<Notification*>(self);
    };
    Activate = [](OrtSyncNotificationImpl*) noexcept -> OrtStatus* { return nullptr; };
    WaitOnHost = [](OrtSyncNotificationImpl* self) noexcept {
      return Wait(static_cast<Notification*>(self)->stream);
    };
    WaitOnDevice = [](OrtSyncNotificationImpl* self, OrtSyncStream*) noexcept {
      return self->WaitOnHost(self);
    };
  }
  void* stream;
};

struct Stream : OrtSyncStreamImpl {
  Stream() : OrtSyncStreamImpl{kApiVersion} {
    const Current current;
    cuStreamCreate(&handle, 1);
    ++streams_made;
    GetHandle = [](OrtSyncStreamImpl* self) noexcept { return static_cast<Stream*>(self)->handle; };
    Flush = OnSessionRunEnd = [](OrtSyncStreamImpl* self) noexcept {
      return Wait(self->GetHandle(self));
    };
    CreateNotification = [](OrtSyncStreamImpl* self, OrtSyncNotificationImpl** made) noexcept {
      return Catch([&] { *made = new (std::nothrow) Notification(self->GetHandle(self)); });
    };
    Release = [](OrtSyncStreamImpl* self) noexcept {
      const Current current;
      cuStreamDestroy_v2(self->GetHandle(self));
      delete static_cast<Stream*>(self);
    };
  }
  void* handle = nullptr;
};

GpuMemory& Memory() {
  static auto* const memory = new GpuMemory;
  return *memory;
}

OrtEp* Provider() {
  static OrtEp provider{kApiVersion};
  provider.GetName = [](const OrtEp*) noexcept -> const char* { return kStreams; };
  provider.GetCapability = [](OrtEp*, const OrtGraph*,
                              OrtEpGraphSupportInfo*) noexcept -> OrtStatus* { return nullptr; };
  return &provider;
}

OrtEpFactory* Factory() {
  static OrtEpFactory factory{kApiVersion};
  factory.GetName =
      factory.GetVendor = [](const OrtEpFactory*) noexcept -> const char* { return kStreams; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return kNvidia; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return "1.0.0"; };
  factory.GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                                   size_t, OrtEpDevice** devices, size_t, size_t* made) noexcept {
    return Catch([&] {
      Ort::ThrowOnError(
          Ort::GetEpApi().CreateEpDevice(self, hardware[0], nullptr, nullptr, devices));
      Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(*devices, Memory().InfoOf(0)));
      *made = 1;
    });
  };
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                        const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions*,
                        const OrtLogger*,
                        OrtEp** made) noexcept { return Catch([&] { *made = Provider(); }); };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp*) noexcept {};
  factory.CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                               OrtAllocator** made) noexcept {
    return Catch([&] { *made = Memory().NewAllocator(info); });
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* made) noexcept {
    GpuMemory::DeleteAllocator(made);
  };
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** made) noexcept {
    return Catch([&] { *made = nullptr; });
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return true; };
  factory.CreateSyncStreamForDevice = [](OrtEpFactory*, const OrtMemoryDevice*,
                                         const OrtKeyValuePairs*,
                                         OrtSyncStreamImpl** made) noexcept {
    return Catch([&] { *made = new (std::nothrow) Stream; });
  };
  return &factory;
}

}  // namespace
}  // namespace detfuse::ort

extern "C" [[gnu::visibility("default")]] OrtStatus* CreateEpFactories(const char*,
                                                                       const OrtApiBase* base,
                                                                       const OrtLogger*,
                                                                       OrtEpFactory** factories,
                                                                       size_t, size_t* made) {
  Ort::InitApi(base->GetApi(detfuse::ort::kApiVersion));
  factories[0] = detfuse::ort::Factory();
  *made = 1;
  return nullptr;
}

extern "C" [[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(OrtEpFactory*) {
  return nullptr;
}
