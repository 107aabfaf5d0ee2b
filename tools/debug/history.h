// The IR after each pass, and what changed between two texts.
#pragma once

#include "ir/weights.h"

namespace detfuse {

struct History {
  void Record(const std::string& pass, const Graph& graph);

  Graph first, last;
  std::vector<std::pair<std::string, std::string>> texts;  // The pass, and the IR after it.
  WeightFile weights{"weights.safetensors"};
};

/// Lines that start with `-`, `+` or a space, with two unchanged ones around each change and
/// "..." for the rest. None if the texts differ only in indentation.
std::vector<std::string> Diff(const std::string& before, const std::string& after);

}  // namespace detfuse
