// The Driver API: start-up, errors, devices and contexts.
#include <dlfcn.h>

#include <cstdio>

#include "sim/driver/context.h"

namespace sim {
namespace {

const char* NameOf(int result) {
  switch (result) {
    case kSuccess:
      return "CUDA_SUCCESS";
#define SIM_NAME(name, value, text) \
  case name:                        \
    return "CUDA_ERROR_" #text;
      SIM_RESULTS(SIM_NAME)
#undef SIM_NAME
    default:
      return nullptr;
  }
}

Driver::Primary& PrimaryOf(int device) {
  Driver::Get().FindDevice(device);
  return Driver::Get().primaries[device];
}

void Activate(Handle handle, int device) {
  Driver& driver = Driver::Get();
  driver.contexts.try_emplace(handle, device, driver.FindDevice(device));
}

void RequireContext(Handle handle) {
  if (!Driver::Get().contexts.contains(handle)) Fail(kInvalidContext, "not a live context");
}

/// The exported function that stands for `name` in the API of that version, or null.
void* FindEntryPoint(const std::string& name, int version) {
  // The names whose newest form is younger than CUDA 11, with the version that brought it.
  static const std::map<std::string, int> recent = {{"cuGetProcAddress", 12000},
                                                    {"cuEventElapsedTime", 12080},
                                                    {"cuCtxSynchronize", 13000},
                                                    {"cuCtxGetDevice", 13000}};
  std::string suffix = recent.contains(name) && version < recent.at(name) ? "" : "_v2";
  if (name == "cuCtxCreate" && version >= 11040) suffix = version >= 12050 ? "_v4" : "_v3";

  Dl_info self{};
  if (!name.starts_with("cu") || !dladdr(reinterpret_cast<void*>(&NameOf), &self)) return nullptr;
  void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* entry = dlsym(library, (name + suffix).c_str());
  if (entry == nullptr) entry = dlsym(library, name.c_str());
  Dl_info found{};  // dlsym also searches the C library.
  if (entry && (!dladdr(entry, &found) || found.dli_fbase != self.dli_fbase)) entry = nullptr;
  dlclose(library);
  return entry;
}

}  // namespace

SIM_API cuInit(unsigned flags) {
  return Call([&] {
    if (flags != 0) Fail(kInvalidValue, "the flags of cuInit must be 0");
    Driver::Initialize();
  });
}

SIM_API cuDriverGetVersion(int* version) {
  return Call([&] { Out(version) = Settings::FromEnvironment().driver_version; });
}

SIM_API cuGetExportTable(const void**, const void*) { return kNotSupported; }

SIM_API cuGetProcAddress_v2(const char* name, void** entry, int version, uint64_t, int* status) {
  return Call([&] {
    Out(entry) = FindEntryPoint(&Out(name), version);
    if (status != nullptr) *status = *entry == nullptr;
  });
}

SIM_API cuGetProcAddress(const char* name, void** entry, int version, uint64_t flags) {
  const Result result = cuGetProcAddress_v2(name, entry, version, flags, nullptr);
  return result == kSuccess && *entry == nullptr ? kNotFound : result;
}

SIM_API cuGetErrorName(int result, const char** name) {
  if (name == nullptr) return kInvalidValue;
  *name = NameOf(result);
  return *name ? kSuccess : kInvalidValue;
}

/// The report of this thread's last failure, if it had that code. It lasts until the next one.
SIM_API cuGetErrorString(int result, const char** text) {
  const ThreadState& thread = ThreadState::Get();
  if (text == nullptr || result == kSuccess || result != thread.last_error) {
    return cuGetErrorName(result, text);
  }
  *text = thread.last_report.c_str();
  return kSuccess;
}

SIM_API cuDeviceGetCount(int* count) {
  return Call([&] { Out(count) = Driver::Get().settings.devices.size(); });
}

SIM_API cuDeviceGet(int* device, int ordinal) {
  return Call([&] {
    Driver::Get().FindDevice(ordinal);
    Out(device) = ordinal;
  });
}

SIM_API cuDeviceGetName(char* name, int length, int device) {
  return Call([&] {
    if (length <= 0) Fail(kInvalidValue, "no room for the name");
    const std::string own =
        Cat("detfuse simulator (sm_", Driver::Get().FindDevice(device).arch, ")");
    const std::string& given = Driver::Get().settings.name;
    std::snprintf(&Out(name), length, "%s", (given.empty() ? own : given).c_str());
  });
}

SIM_API cuDeviceGetAttribute(int* value, int attribute, int device) {
  return Call([&] { Out(value) = Driver::Get().FindDevice(device).Attribute(attribute); });
}

SIM_API cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return Call([&] {
    Driver::Get().FindDevice(device);
    Out(bytes) = kDeviceBytes;
  });
}

SIM_API cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return Call([&] {
    Driver::Primary& primary = PrimaryOf(device);
    Out(context) = primary.handle;
    Activate(primary.handle, device);
    ++primary.references;
  });
}

SIM_API cuDevicePrimaryCtxRelease_v2(int device) {
  return Call([&] {
    Driver::Primary& primary = PrimaryOf(device);
    if (primary.references == 0) Fail(kInvalidContext, "the primary context is not retained");
    if (--primary.references == 0) Driver::Get().contexts.erase(primary.handle);
  });
}

SIM_API cuDevicePrimaryCtxReset_v2(int device) {
  return Call([&] {
    const Driver::Primary& primary = PrimaryOf(device);
    if (Driver::Get().contexts.erase(primary.handle)) Activate(primary.handle, device);
  });
}

SIM_API cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return Call([&] {
    Out(active) = PrimaryOf(device).references > 0;
    Out(flags) = 0;
  });
}

SIM_API cuCtxCreate_v2(Handle* context, unsigned, int device) {
  return Call([&] {
    Activate(Out(context) = NewHandle(), device);
    ThreadState::Get().contexts.push_back(*context);
  });
}

SIM_API cuCtxCreate_v3(Handle* context, const void*, int, unsigned flags, int device) {
  return cuCtxCreate_v2(context, flags, device);
}

SIM_API cuCtxCreate_v4(Handle* context, const void*, unsigned flags, int device) {
  return cuCtxCreate_v2(context, flags, device);
}

SIM_API cuCtxDestroy_v2(Handle context) {
  return Call([&] {
    RequireContext(context);
    Driver& driver = Driver::Get();
    if (PrimaryOf(driver.contexts.at(context).ordinal).handle == context) {
      Fail(kInvalidContext, "a primary context is released, not destroyed");
    }
    driver.contexts.erase(context);
    std::vector<Handle>& stack = ThreadState::Get().contexts;
    if (!stack.empty() && stack.back() == context) stack.pop_back();
  });
}

SIM_API cuCtxPushCurrent_v2(Handle context) {
  return Call([&] {
    RequireContext(context);
    ThreadState::Get().contexts.push_back(context);
  });
}

SIM_API cuCtxPopCurrent_v2(Handle* context) {
  return Call([&] {
    std::vector<Handle>& stack = ThreadState::Get().contexts;
    if (stack.empty()) Fail(kInvalidContext, "no context is current on this thread");
    if (context != nullptr) *context = stack.back();
    stack.pop_back();
  });
}

SIM_API cuCtxSetCurrent(Handle context) {
  return Call([&] {
    if (context != 0) RequireContext(context);
    std::vector<Handle>& stack = ThreadState::Get().contexts;
    if (!stack.empty()) stack.pop_back();
    if (context != 0) stack.push_back(context);
  });
}

SIM_API cuCtxGetCurrent(Handle* context) {
  return Call([&] {
    Driver::Get();
    const std::vector<Handle>& stack = ThreadState::Get().contexts;
    Out(context) = stack.empty() ? 0 : stack.back();
  });
}

SIM_API cuCtxGetDevice_v2(int* device, Handle context) {
  return Call([&] {
    if (context != 0) RequireContext(context);
    Out(device) = (context ? Driver::Get().contexts.at(context) : CurrentContext(true)).ordinal;
  });
}

SIM_API cuCtxGetDevice(int* device) { return cuCtxGetDevice_v2(device, 0); }

SIM_API cuCtxSynchronize_v2(Handle handle) {
  return Call([&] {
    if (handle != 0) RequireContext(handle);
    Context& context = handle ? Driver::Get().contexts.at(handle) : CurrentContext();
    for (Capture* capture : context.queue.captures()) {
      capture->Break(kCaptureUnsupported, "synchronising a context with a stream being captured");
    }
    context.WaitForAll();
  });
}

SIM_API cuCtxSynchronize() { return cuCtxSynchronize_v2(0); }

}  // namespace sim
