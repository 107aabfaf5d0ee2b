// The driver's state: contexts, the objects that they own, and the wrapper around every call.
#pragma once

#include <map>

#include "sim/driver/device.h"
#include "sim/driver/stream.h"
#include "sim/ptx/module.h"

#define SIM_API extern "C" [[gnu::visibility("default")]] Result

namespace sim {

/// Handles are numbers that are never used twice, so a stale or foreign one is always caught.
using Handle = uintptr_t;
Handle NewHandle();

template <class T>
class Table {
 public:
  explicit Table(const char* kind) : kind_(kind) {}

  template <class... Args>
  Handle Add(Args&&... args) {
    return items.try_emplace(NewHandle(), std::forward<Args>(args)...).first->first;
  }
  T& operator[](Handle handle) {
    const auto found = items.find(handle);
    if (found != items.end()) return found->second;
    Fail(kInvalidHandle, "the ", kind_, " was destroyed, or belongs to another context");
  }
  void Remove(Handle handle) {
    (*this)[handle];
    items.erase(handle);
  }

  std::map<Handle, T> items;

 private:
  const char* kind_;
};

struct Function {
  Handle module;
  std::shared_ptr<const Kernel> kernel;
  int max_dynamic_shared_bytes;
};

struct Context {
  Context(int ordinal, const Device& device) : ordinal(ordinal), device(device) {}
  ~Context() { queue.Abandon(); }

  /// Takes the null handle, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` as well.
  Stream& FindStream(Handle handle);

  /// Runs the work, then reports the context's fault if it has one.
  void Wait(const std::shared_ptr<Work>& work);
  void WaitForAll();
  void RequireHealthy() const;

  int ordinal;
  Device device;
  GlobalMemory memory;
  std::map<const std::byte*, std::vector<std::byte>, std::greater<>> pinned;
  Table<Module> modules{"module"};
  std::set<Handle> faulting, hanging;  // Modules, by `Settings::fault` and `hang`.
  Table<Function> functions{"function"};
  Table<Stream> streams{"stream"};
  Table<Event> events{"event"};
  Table<Graph> graphs{"graph"};
  Table<GraphExec> executables{"executable graph"};
  std::map<std::thread::id, Handle> thread_streams;
  Streams queue;
};

struct Driver {
  struct Primary {
    Handle handle = NewHandle();
    int references = 0;
  };

  /// Fails before `cuInit`.
  static Driver& Get();
  static void Initialize();

  const Device& FindDevice(int ordinal) const;

  Settings settings;
  std::vector<Primary> primaries;
  std::map<Handle, Context> contexts;
};

struct ThreadState {
  static ThreadState& Get();

  std::vector<Handle> contexts;
  CaptureMode capture_mode = kCaptureGlobal;
  Result last_error = kSuccess;
  std::string last_report;
};

/// The calling thread's context. Unless it `may_be_faulted`, a context that has had a fault
/// reports it again.
Context& CurrentContext(bool may_be_faulted = false);

/// Fails, and invalidates the capture, if one forbids calls that may allocate or synchronise.
void RequireNoCapture(const char* action);

/// Runs one API call under the driver's lock, and turns its failure into a result and a report.
Result Call(const std::function<void()>& body);

template <class T>
T& Out(T* pointer) {
  if (pointer == nullptr) Fail(kInvalidValue, "an argument is a null pointer");
  return *pointer;
}

}  // namespace sim
