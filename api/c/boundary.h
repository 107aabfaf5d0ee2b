// What every function of the C interface does at its edge.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "api/include/detfuse/detfuse.h"
#include "runtime/port.h"

namespace detfuse {

/// A pointer of any type, for `Guard`.
struct Given {
  template <class T>
  Given(T* pointer) : null(pointer == nullptr) {}  // NOLINT(google-explicit-constructor)
  bool null;
};

/// For a call that gives a new handle there, or leaves null if it fails.
template <class T>
Given Result(T** handle) {
  if (handle) *handle = nullptr;
  return handle;
}

/// Runs `body` unless one of `required` is null, and turns its failure or exception into a status.
detfuse_status* Guard(const char* function, std::initializer_list<Given> required,
                      const std::function<Status()>& body) noexcept;

/// The caller's struct, which may be older or newer than this library's, or null.
template <class Options>
StatusOr<Options> ReadOptions(const Options* given) {
  constexpr size_t kLargest = 4096;
  Options options{};
  if (given == nullptr) return options;
  if (given->size < sizeof(size_t) || given->size > kLargest)
    return InvalidArgumentError("the options' size is ", given->size,
                                "; start them with DETFUSE_OPTIONS");
  const size_t known = std::min(given->size, sizeof(Options));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + known, bytes + given->size, [](char byte) { return byte != 0; }))
    return InvalidArgumentError(
        "the options set a field that this version of detfuse does not know");
  std::memcpy(&options, given, known);
  return options;
}

// A field added in a struct's tail padding would not change its size, so none may have any.
#define DETFUSE_ENDS_WITH(type, last) \
  static_assert(offsetof(type, last) + sizeof(decltype(type::last)) == sizeof(type))
DETFUSE_ENDS_WITH(detfuse_artifact_options, lasting);
DETFUSE_ENDS_WITH(detfuse_compile_options, keep_fp32);
DETFUSE_ENDS_WITH(detfuse_division_options, counts);
DETFUSE_ENDS_WITH(detfuse_execution_options, simulated);
DETFUSE_ENDS_WITH(detfuse_graph_options, pixels);

inline Status CheckThreads(int threads) {
  constexpr int kMaxThreads = 1024;
  if (threads < 0 || threads > kMaxThreads)
    return InvalidArgumentError("threads must be from 0 to ", kMaxThreads);
  return {};
}

inline Status CheckDevice(int device) {
  if (device < DETFUSE_AUTO || device > DETFUSE_CPU)
    return InvalidArgumentError("there is no device ", device);
  return {};
}

DLDataType ToDLPack(DType type);

/// Whether the host can read the tensor. If not, it is on a GPU or is refused by `FromDLPack`.
inline bool IsOnHost(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
}

StatusOr<Tensor> FromDLPack(const DLTensor& tensor);
/// `role` is "input" or "output", for messages.
StatusOr<std::vector<Tensor>> FromDLPack(const DLTensor* tensors, size_t count, const char* role,
                                         const std::vector<Port>& ports);

}  // namespace detfuse
