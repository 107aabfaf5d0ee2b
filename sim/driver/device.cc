#include "sim/driver/device.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <thread>

#include "sim/error.h"

namespace sim {
namespace {

// Those after the first nine are listed only on request.
constexpr size_t kDefaultDevices = 9;
constexpr Device kDevices[] = {
    {80, 163 << 10, 108, 2048}, {75, 64 << 10, 40, 1024},   {86, 99 << 10, 84, 1536},
    {89, 99 << 10, 128, 1536},  {90, 227 << 10, 132, 2048}, {100, 227 << 10, 148, 2048},
    {120, 99 << 10, 170, 1536}, {70, 96 << 10, 80, 2048},   {61, 48 << 10, 28, 2048},
    {60, 48 << 10, 56, 2048},   {87, 163 << 10, 16, 1536},  {103, 227 << 10, 148, 2048},
    {121, 99 << 10, 48, 1536}};

uint64_t ParsePositive(const char* name, std::string_view text) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value == 0) {
    Fail(kInvalidValue, name, ": '", text, "' is not a positive integer");
  }
  return value;
}

uint64_t PositiveOr(const char* name, uint64_t fallback) {
  const std::string text = Environment(name);
  return text.empty() ? fallback : ParsePositive(name, text);
}

}  // namespace

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

int Device::Attribute(int attribute) const {
  constexpr int kLastAttribute = 147;
  const int reserved_shared_bytes = arch >= 80 ? 1024 : 0;
  const std::pair<int, int> values[] = {
      {1, 1024},                                       // MAX_THREADS_PER_BLOCK
      {2, 1024},                                       // MAX_BLOCK_DIM_X
      {3, 1024},                                       // MAX_BLOCK_DIM_Y
      {4, 64},                                         // MAX_BLOCK_DIM_Z
      {5, INT32_MAX},                                  // MAX_GRID_DIM_X
      {6, 65535},                                      // MAX_GRID_DIM_Y
      {7, 65535},                                      // MAX_GRID_DIM_Z
      {8, kDefaultSharedBytes},                        // MAX_SHARED_MEMORY_PER_BLOCK
      {9, 65536},                                      // TOTAL_CONSTANT_MEMORY
      {10, 32},                                        // WARP_SIZE
      {12, 65536},                                     // MAX_REGISTERS_PER_BLOCK
      {16, multiprocessors},                           // MULTIPROCESSOR_COUNT
      {39, threads_per_multiprocessor},                // MAX_THREADS_PER_MULTIPROCESSOR
      {41, 1},                                         // UNIFIED_ADDRESSING
      {75, arch / 10},                                 // COMPUTE_CAPABILITY_MAJOR
      {76, arch % 10},                                 // COMPUTE_CAPABILITY_MINOR
      {81, max_shared_bytes + reserved_shared_bytes},  // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
      {82, 65536},                                     // MAX_REGISTERS_PER_MULTIPROCESSOR
      {97, max_shared_bytes},                          // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
      {111, reserved_shared_bytes}};                   // RESERVED_SHARED_MEMORY_PER_BLOCK
  if (attribute < 1 || attribute > kLastAttribute) {
    Fail(kInvalidValue, "unknown device attribute ", attribute);
  }
  for (const auto& [key, value] : values) {
    if (key == attribute) return value;
  }
  return 0;
}

Settings Settings::FromEnvironment() {
  Settings settings;
  settings.host_threads = std::clamp<uint64_t>(
      PositiveOr("DETFUSE_SIM_THREADS", std::thread::hardware_concurrency()), 1, 1024);
  settings.driver_version = PositiveOr("DETFUSE_SIM_DRIVER", 13000);
  settings.max_steps = PositiveOr("DETFUSE_SIM_MAX_STEPS", uint64_t{1} << 30);
  settings.name = Environment("DETFUSE_SIM_NAME");
  settings.fault = Environment("DETFUSE_SIM_FAULT");
  settings.hang = Environment("DETFUSE_SIM_HANG");

  std::istringstream list(Environment("DETFUSE_SIM_DEVICES"));
  for (std::string item; std::getline(list, item, ',');) {
    const uint64_t arch = ParsePositive("DETFUSE_SIM_DEVICES", item);
    const Device* device =
        std::ranges::find(kDevices, arch, [](const Device& d) -> uint64_t { return d.arch; });
    if (device == std::end(kDevices)) {
      Fail(kInvalidValue, "DETFUSE_SIM_DEVICES: there is no simulated sm_", arch);
    }
    settings.devices.push_back(*device);
  }
  if (settings.devices.empty()) settings.devices.assign(kDevices, kDevices + kDefaultDevices);
  return settings;
}

}  // namespace sim
