// The provider's options, which `docs/onnx-runtime.md` lists.
#pragma once

#include <optional>

#include "ort/api.h"

namespace detfuse::ort {

struct Settings {
  /// An unknown option or value is an error.
  static StatusOr<Settings> Read(const OrtSessionOptions* session);

  /// The one that was given, or else that of ONNX Runtime's own provider for the device.
  int PrecisionOn(bool gpu) const;

  std::optional<int> precision;  // A `detfuse_precision`.
  int threads = 0;
  std::vector<std::string> exclude, disable, keep_fp32;
  std::optional<std::string> cache_dir, dump_dir, tuning;
  bool greedy = false;    // Whether to take even what is expected to be no faster.
  bool fallback = false;  // Whether the session is a part's `Fallback`.
};

}  // namespace detfuse::ort
