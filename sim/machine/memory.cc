#include "sim/machine/memory.h"

#include <sys/mman.h>

#include <atomic>

#include "sim/error.h"

namespace sim {
namespace {

constexpr int kSlotBits = 38;
// An allocation has the promised alignment of 256 bytes and no more, and soon crosses a 4 GiB
// boundary, which shows up pointer arithmetic done in 32 bits.
constexpr uint64_t kStartInSlot = (uint64_t{1} << (kSlotBits - 1)) - 256;

std::atomic<uint64_t> next_slot = kGlobalWindow >> kSlotBits;

}  // namespace

GlobalMemory::~GlobalMemory() {
  for (const auto& [slot, allocation] : slots_) munmap(allocation.data, allocation.bytes);
}

const Allocation& GlobalMemory::Allocate(uint64_t bytes) {
  if (bytes == 0) Fail(kInvalidValue, "an allocation cannot be empty");
  if (bytes > kDeviceBytes - used_) {
    Fail(kOutOfMemory, "out of memory: ", bytes, " bytes wanted, ", kDeviceBytes - used_, " free");
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED)
    Fail(kOutOfMemory, "out of memory: the host cannot map ", bytes, " bytes");
  used_ += bytes;
  const uint64_t slot = next_slot++;
  return slots_[slot] = {(slot << kSlotBits) + kStartInSlot, bytes, static_cast<std::byte*>(data)};
}

void GlobalMemory::Free(uint64_t address) {
  const Allocation* allocation = Find(address, 1);
  if (allocation == nullptr) Fail(kInvalidValue, "freeing ", Hex{address}, ": ", Explain(address));
  if (allocation->address != address) {
    Fail(kInvalidValue, "freeing ", Hex{address}, ": not the start of an allocation");
  }
  munmap(allocation->data, allocation->bytes);
  used_ -= allocation->bytes;
  slots_.erase(address >> kSlotBits);
}

const Allocation* GlobalMemory::Find(uint64_t address, uint64_t bytes) const {
  const auto found = slots_.find(address >> kSlotBits);
  return found != slots_.end() && found->second.Holds(address, bytes) ? &found->second : nullptr;
}

std::string GlobalMemory::Explain(uint64_t address) const {
  const uint64_t slot = address >> kSlotBits;
  if (const auto found = slots_.find(slot); found != slots_.end()) {
    const Allocation& nearest = found->second;
    return Cat("out of bounds, at offset ", int64_t(address - nearest.address),
               " of an allocation of ", nearest.bytes, " bytes");
  }
  if (address < 65536) return "a null pointer";
  if (address < kSharedWindow) return "not device memory (a host pointer?)";
  if (address >= kGlobalWindow && slot < next_slot) {
    return "the memory was freed, or belongs to another context";
  }
  return "not in any allocation";
}

}  // namespace sim
