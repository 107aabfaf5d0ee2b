// The Python literals that the header of a `.npy` file may hold.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace detfuse {

struct PythonLiteral {
  enum Kind { kString, kInteger, kBool, kTuple, kList, kDict };

  Kind kind = kString;
  std::string text = {};
  int64_t number = 0;                     // Also of a bool.
  std::vector<PythonLiteral> items = {};  // A dict's keys and values take turns.
};

/// Takes the spellings of Python 3, and Python 2's `3L`.
StatusOr<PythonLiteral> ParsePythonLiteral(std::string_view text);

}  // namespace detfuse
