// Device memory, and the layout of the generic address space.
//
// Every simulated memory holds its bytes inverted. Zero pages from the operating system then read
// as 0xff, which is NaN in each float type, so poisoning an allocation costs nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>

namespace sim {

// None of these addresses can be mapped by a host process.
inline constexpr uint64_t kWindowBytes = uint64_t{1} << 32;
inline constexpr uint64_t kSharedWindow = uint64_t{1} << 54;
inline constexpr uint64_t kLocalWindow = kSharedWindow + 2 * kWindowBytes;
inline constexpr uint64_t kParameterWindow = kSharedWindow + 4 * kWindowBytes;
inline constexpr uint64_t kGlobalWindow = uint64_t{1} << 55;

inline constexpr uint64_t kDeviceBytes = uint64_t{64} << 30;

template <class T>
T Peek(const std::byte* memory) {
  T value;
  std::memcpy(&value, memory, sizeof(T));
  return static_cast<T>(~value);
}

template <class T>
void Poke(std::byte* memory, T value) {
  value = static_cast<T>(~value);
  std::memcpy(memory, &value, sizeof(T));
}

/// Copies from host memory to simulated memory, or back.
inline void CopyInverted(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    static_cast<std::byte*>(to)[i] = ~static_cast<const std::byte*>(from)[i];
  }
}

struct Allocation {
  uint64_t address = 0;
  uint64_t bytes = 0;
  std::byte* data = nullptr;

  bool Holds(uint64_t start, uint64_t size) const {
    return size <= bytes && start - address <= bytes - size;
  }
  std::byte* At(uint64_t start) const { return data + (start - address); }
};

/// The allocations of one context. They lie far apart and their addresses are never used again,
/// so an overrun or a stale pointer cannot land in another.
class GlobalMemory {
 public:
  GlobalMemory() = default;
  GlobalMemory(const GlobalMemory&) = delete;
  ~GlobalMemory();

  const Allocation& Allocate(uint64_t bytes);
  void Free(uint64_t address);

  /// The allocation that holds the whole range, or null.
  const Allocation* Find(uint64_t address, uint64_t bytes) const;

  /// Why `Find` gave null.
  std::string Explain(uint64_t address) const;

  uint64_t used() const { return used_; }

 private:
  std::map<uint64_t, Allocation> slots_;
  uint64_t used_ = 0;
};

}  // namespace sim
