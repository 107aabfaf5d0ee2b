// The provider's options, which `docs/onnx-runtime.md` lists.
#pragma once

#include <optional>

#include "ort/api.h"

namespace detfuse::ort {

struct Settings {
  /// An unknown option or value is an error.
  static StatusOr<Settings> Read(const OrtSessionOptions* session);

  int precision = 0;  // A `detfuse_precision`.
  int threads = 0;
  std::vector<std::string> exclude, disable;
  std::optional<std::string> cache_dir, dump_dir, tuning;
  bool greedy = false;  // Whether the session has no other provider to fall back on.
};

}  // namespace detfuse::ort
