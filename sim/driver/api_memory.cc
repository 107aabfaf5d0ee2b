// The Driver API: allocation, copies and fills.
#include "sim/driver/tasks.h"

namespace sim {
namespace {

/// Checked when work is queued, and again when it runs: a graph may outlive the memory.
std::byte* Resolve(const Context& context, uint64_t address, uint64_t bytes,
                   Result code = kIllegalAddress) {
  if (const Allocation* found = context.memory.Find(address, bytes)) return found->At(address);
  Fail(code, bytes, " bytes at ", Hex{address}, ": ", context.memory.Explain(address));
}

void RequireHost(const void* pointer) {
  if (pointer == nullptr || reinterpret_cast<uint64_t>(pointer) >> 54 == kGlobalWindow >> 54) {
    Fail(kInvalidValue, Hex{reinterpret_cast<uint64_t>(pointer)}, " is not a host pointer");
  }
}

bool IsPinned(const Context& context, const std::byte* pointer) {
  const auto found = context.pinned.lower_bound(pointer);
  return found != context.pinned.end() && pointer < found->first + found->second.size();
}

/// The calls without a stream use the legacy one, and only those to or from the host wait for it.
Result ThenWait(Result queued) {
  if (queued != kSuccess) return queued;
  return Call([] {
    Context& context = CurrentContext();
    context.Wait(context.queue.Pending(context.queue.legacy()));
  });
}

template <class T>
Result Fill(uint64_t to, T value, size_t count, Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    if (count == 0) return;
    context.queue.Enqueue(context.FindStream(stream),
                          FillTask(context, to, value, sizeof(T), count));
  });
}

}  // namespace

Task FillTask(Context& context, uint64_t to, uint32_t value, uint32_t element_bytes, size_t count) {
  if (count == 0 || count > kDeviceBytes || element_bytes > 4 ||
      !std::has_single_bit(element_bytes))
    Fail(kInvalidValue, "cannot fill ", count, " elements of ", element_bytes, " bytes");
  if (to % element_bytes != 0)
    Fail(kInvalidValue, Hex{to}, " is misaligned, needs ", element_bytes);
  const size_t bytes = count * element_bytes;
  Resolve(context, to, bytes, kInvalidValue);
  return [=, &context] {
    std::byte* data = Resolve(context, to, bytes);
    for (size_t i = 0; i < bytes; ++i)
      Poke<uint8_t>(data + i, value >> 8 * (i & (element_bytes - 1)));
  };
}

SIM_API cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  return Call([&] {
    Context& context = CurrentContext();
    RequireNoCapture("allocating memory");
    uint64_t& result = Out(address);
    result = context.memory.Allocate(bytes).address;
  });
}

SIM_API cuMemFree_v2(uint64_t address) {
  return Call([&] {
    Context& context = CurrentContext();
    if (address == 0) return;
    RequireNoCapture("freeing memory");
    for (const auto& [handle, module] : context.modules.items) {
      if (module.Owns(address)) Fail(kInvalidValue, Hex{address}, " is a module's variable");
    }
    context.WaitForAll();
    context.memory.Free(address);
  });
}

SIM_API cuMemGetInfo_v2(size_t* free, size_t* total) {
  return Call([&] {
    Out(free) = kDeviceBytes - CurrentContext().memory.used();
    Out(total) = kDeviceBytes;
  });
}

SIM_API cuMemGetAddressRange_v2(uint64_t* base, size_t* bytes, uint64_t address) {
  return Call([&] {
    const GlobalMemory& memory = CurrentContext().memory;
    const Allocation* found = memory.Find(address, 1);
    if (found == nullptr) Fail(kNotFound, Hex{address}, ": ", memory.Explain(address));
    if (base != nullptr) *base = found->address;
    if (bytes != nullptr) *bytes = found->bytes;
  });
}

SIM_API cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  return Call([&] {
    Context& context = CurrentContext();
    RequireNoCapture("allocating pinned memory");
    if (bytes > kDeviceBytes) Fail(kOutOfMemory, "cannot pin ", bytes, " bytes");
    std::vector<std::byte> memory(std::max<size_t>(bytes, 1), std::byte{0xff});
    std::byte* start = memory.data();
    Out(pointer) = start;
    context.pinned[start] = std::move(memory);
  });
}

SIM_API cuMemAllocHost_v2(void** pointer, size_t bytes) {
  return cuMemHostAlloc(pointer, bytes, 0);
}

SIM_API cuMemFreeHost(void* pointer) {
  return Call([&] {
    Context& context = CurrentContext();
    RequireNoCapture("freeing pinned memory");
    context.WaitForAll();
    if (pointer != nullptr && context.pinned.erase(static_cast<std::byte*>(pointer)) == 0) {
      Fail(kInvalidValue, "not the start of pinned memory");
    }
  });
}

SIM_API cuMemcpyHtoDAsync_v2(uint64_t to, const void* from, size_t bytes, Handle handle) {
  return Call([&] {
    Context& context = CurrentContext();
    Stream& stream = context.FindStream(handle);
    if (bytes == 0) return;
    RequireHost(from);
    Resolve(context, to, bytes, kInvalidValue);
    // As in the real driver, pageable memory is staged before the call returns.
    const auto* source = static_cast<const std::byte*>(from);
    std::vector<std::byte> staged;
    if (!stream.capture && !IsPinned(context, source)) staged.assign(source, source + bytes);
    context.queue.Enqueue(stream, [=, &context, staged = std::move(staged)] {
      CopyInverted(Resolve(context, to, bytes), staged.empty() ? source : staged.data(), bytes);
    });
  });
}

SIM_API cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    if (bytes == 0) return;
    RequireHost(to);
    Resolve(context, from, bytes, kInvalidValue);
    context.queue.Enqueue(context.FindStream(stream), [=, &context] {
      CopyInverted(to, Resolve(context, from, bytes), bytes);
    });
  });
}

SIM_API cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    if (bytes == 0) return;
    Resolve(context, to, bytes, kInvalidValue);
    Resolve(context, from, bytes, kInvalidValue);
    context.queue.Enqueue(context.FindStream(stream), [=, &context] {
      std::memmove(Resolve(context, to, bytes), Resolve(context, from, bytes), bytes);
    });
  });
}

SIM_API cuMemcpyHtoD_v2(uint64_t to, const void* from, size_t bytes) {
  return ThenWait(cuMemcpyHtoDAsync_v2(to, from, bytes, 0));
}

SIM_API cuMemcpyDtoH_v2(void* to, uint64_t from, size_t bytes) {
  return ThenWait(cuMemcpyDtoHAsync_v2(to, from, bytes, 0));
}

SIM_API cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t bytes) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, 0);
}

SIM_API cuMemsetD8Async(uint64_t to, uint8_t value, size_t count, Handle stream) {
  return Fill(to, value, count, stream);
}

SIM_API cuMemsetD16Async(uint64_t to, uint16_t value, size_t count, Handle stream) {
  return Fill(to, value, count, stream);
}

SIM_API cuMemsetD32Async(uint64_t to, uint32_t value, size_t count, Handle stream) {
  return Fill(to, value, count, stream);
}

SIM_API cuMemsetD8_v2(uint64_t to, uint8_t value, size_t count) {
  return Fill(to, value, count, 0);
}

SIM_API cuMemsetD16_v2(uint64_t to, uint16_t value, size_t count) {
  return Fill(to, value, count, 0);
}

SIM_API cuMemsetD32_v2(uint64_t to, uint32_t value, size_t count) {
  return Fill(to, value, count, 0);
}

}  // namespace sim
