// The fastest candidate for each shape on each GPU, as measured, and the file that keeps them.
#pragma once

#include <map>

#include "base/file.h"

namespace detfuse {

struct TunedChoice {
  std::string kernel;  // A candidate's name.
  double microseconds = 0;
};

/// By `Step::shape`.
using TunedChoices = std::map<std::string, TunedChoice>;

struct Tuning {
  struct Gpu {
    int arch = 0;
    TunedChoices winners;
  };

  /// A missing file is an empty one.
  static StatusOr<Tuning> Read(const Path& path);
  static StatusOr<Tuning> Decode(std::string_view text);
  std::string Encode() const;

  /// Those of the GPU with this name or, with no name, of all GPUs of the architecture.
  TunedChoices For(const std::string& name, int arch) const;

  std::map<std::string, Gpu> gpus;  // By name.
};

}  // namespace detfuse
