#include "sim/driver/context.h"

#include <mutex>

namespace sim {
namespace {

// Never destroyed, since a client may call from its own static destructors.
Driver* driver = nullptr;

}  // namespace

Handle NewHandle() {
  static Handle last = 0x1000;
  return last += 16;
}

Stream& Context::FindStream(Handle handle) {
  constexpr Handle kLegacy = 1, kPerThread = 2;
  if (handle <= kLegacy) return queue.legacy();
  if (handle != kPerThread) return streams[handle];
  const auto [entry, added] = thread_streams.try_emplace(std::this_thread::get_id());
  if (added) queue.Add(streams[entry->second = streams.Add()]);
  return streams[entry->second];
}

void Context::Wait(const std::shared_ptr<Work>& work) {
  queue.Finish(work);
  RequireHealthy();
}

void Context::WaitForAll() {
  queue.FinishAll();
  RequireHealthy();
}

void Context::RequireHealthy() const {
  if (queue.fault()) throw Error(*queue.fault());
}

Driver& Driver::Get() {
  if (driver == nullptr) Fail(kNotInitialized, "cuInit has not been called");
  return *driver;
}

void Driver::Initialize() {
  if (driver != nullptr) return;
  const Settings settings = Settings::FromEnvironment();
  driver = new Driver{settings, std::vector<Primary>(settings.devices.size()), {}};
}

const Device& Driver::FindDevice(int ordinal) const {
  if (size_t(ordinal) >= settings.devices.size()) {
    Fail(kInvalidDevice, "there is no device ", ordinal);
  }
  return settings.devices[ordinal];
}

ThreadState& ThreadState::Get() {
  // A thread's state goes when the thread ends, which for the main thread is before static
  // destructors run. A call from one of those gets a new state.
  thread_local ThreadState* state = nullptr;
  struct Owner {
    ~Owner() { delete std::exchange(state, nullptr); }
  };
  if (state == nullptr) {
    state = new ThreadState;
    thread_local const Owner owner;
  }
  return *state;
}

Context& CurrentContext(bool may_be_faulted) {
  std::map<Handle, Context>& contexts = Driver::Get().contexts;
  const std::vector<Handle>& stack = ThreadState::Get().contexts;
  if (stack.empty()) Fail(kInvalidContext, "no context is current on this thread");
  const auto found = contexts.find(stack.back());
  if (found == contexts.end()) Fail(kContextIsDestroyed, "the current context was destroyed");
  if (!may_be_faulted) found->second.RequireHealthy();
  return found->second;
}

void RequireNoCapture(const char* action) {
  const CaptureMode mode = ThreadState::Get().capture_mode;
  if (mode == kCaptureRelaxed) return;
  for (const auto& [handle, context] : Driver::Get().contexts) {
    for (Capture* capture : context.queue.captures()) {
      if (capture->thread == std::this_thread::get_id()
              ? capture->mode != kCaptureRelaxed
              : capture->mode == kCaptureGlobal && mode == kCaptureGlobal) {
        capture->Break(kCaptureUnsupported, Cat(action, " while a stream is being captured"));
      }
    }
  }
}

Result Call(const std::function<void()>& body) {
  static std::mutex mutex;
  const auto report = [](Result code, const char* text) {
    ThreadState& thread = ThreadState::Get();
    thread.last_report = text;
    return thread.last_error = code;
  };
  try {
    const std::lock_guard lock(mutex);
    body();
    return kSuccess;
  } catch (const Error& error) {
    return report(error.code, error.what());
  } catch (const std::bad_alloc&) {
    return report(kOutOfMemory, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(kUnknown, error.what());
  }
}

}  // namespace sim
