// ONNX Runtime's interface, which arrives as a table when the library is registered.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include "base/status.h"

namespace detfuse::ort {

/// That of ONNX Runtime 1.24. The headers may be newer, but nothing newer may be called.
inline constexpr uint32_t kApiVersion = 24;
inline constexpr char kName[] = "detfuse";

/// Both of the C++ wrappers throw, and no exception may reach ONNX Runtime.
template <class Body>
OrtStatus* Catch(const Body& body) noexcept try {
  body();
  return nullptr;
} catch (const std::exception& error) {
  return Ort::GetApi().CreateStatus(ORT_EP_FAIL, Cat(kName, ": ", error.what()).c_str());
}

inline void OrThrow(const Status& status) {
  if (!status.ok()) throw std::runtime_error(Cat(status.message()));
}

template <class T>
T OrThrow(StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace detfuse::ort
