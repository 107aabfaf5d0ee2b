// Failures travel as exceptions, and become result codes at the edge of the Driver API.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace sim {

#define SIM_RESULTS(X)                                     \
  X(kInvalidValue, 1, INVALID_VALUE)                       \
  X(kOutOfMemory, 2, OUT_OF_MEMORY)                        \
  X(kNotInitialized, 3, NOT_INITIALIZED)                   \
  X(kInvalidDevice, 101, INVALID_DEVICE)                   \
  X(kInvalidImage, 200, INVALID_IMAGE)                     \
  X(kInvalidContext, 201, INVALID_CONTEXT)                 \
  X(kNoBinaryForGpu, 209, NO_BINARY_FOR_GPU)               \
  X(kInvalidPtx, 218, INVALID_PTX)                         \
  X(kUnsupportedPtxVersion, 222, UNSUPPORTED_PTX_VERSION)  \
  X(kFileNotFound, 301, FILE_NOT_FOUND)                    \
  X(kInvalidHandle, 400, INVALID_HANDLE)                   \
  X(kIllegalState, 401, ILLEGAL_STATE)                     \
  X(kNotFound, 500, NOT_FOUND)                             \
  X(kNotReady, 600, NOT_READY)                             \
  X(kIllegalAddress, 700, ILLEGAL_ADDRESS)                 \
  X(kLaunchTimeout, 702, LAUNCH_TIMEOUT)                   \
  X(kContextIsDestroyed, 709, CONTEXT_IS_DESTROYED)        \
  X(kAssert, 710, ASSERT)                                  \
  X(kIllegalInstruction, 715, ILLEGAL_INSTRUCTION)         \
  X(kMisalignedAddress, 716, MISALIGNED_ADDRESS)           \
  X(kInvalidAddressSpace, 717, INVALID_ADDRESS_SPACE)      \
  X(kLaunchFailed, 719, LAUNCH_FAILED)                     \
  X(kNotSupported, 801, NOT_SUPPORTED)                     \
  X(kCaptureUnsupported, 900, STREAM_CAPTURE_UNSUPPORTED)  \
  X(kCaptureInvalidated, 901, STREAM_CAPTURE_INVALIDATED)  \
  X(kCaptureMerge, 902, STREAM_CAPTURE_MERGE)              \
  X(kCaptureUnmatched, 903, STREAM_CAPTURE_UNMATCHED)      \
  X(kCaptureUnjoined, 904, STREAM_CAPTURE_UNJOINED)        \
  X(kCaptureIsolation, 905, STREAM_CAPTURE_ISOLATION)      \
  X(kCaptureImplicit, 906, STREAM_CAPTURE_IMPLICIT)        \
  X(kCapturedEvent, 907, CAPTURED_EVENT)                   \
  X(kCaptureWrongThread, 908, STREAM_CAPTURE_WRONG_THREAD) \
  X(kUnknown, 999, UNKNOWN)

/// The values of `CUresult` that the simulator returns.
enum Result : int {
  kSuccess = 0,
#define SIM_ENUMERATE(name, value, text) name = (value),
  SIM_RESULTS(SIM_ENUMERATE)
#undef SIM_ENUMERATE
};

struct Error : std::runtime_error {
  Error(Result code, const std::string& report, int lane = -1)
      : std::runtime_error(report), code(code), lane(lane) {}
  Result code;
  int lane;  // The lane of the running warp that is at fault, or -1.
};

struct Hex {
  uint64_t value;
  friend std::ostream& operator<<(std::ostream& out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

template <class... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(Result code, const Parts&... parts) {
  throw Error(code, Cat(parts...));
}

/// Fails the running instruction. The block adds the kernel, line and thread to the report.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void FailLane(int lane, Result code, const Parts&... parts) {
  throw Error(code, Cat(parts...), lane);
}

}  // namespace sim
