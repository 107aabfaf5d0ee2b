// Runs code that may crash or hang, in a process of its own.
#pragma once

#include <functional>
#include <vector>

#include "base/status.h"

namespace detfuse {

struct Ending {
  std::vector<std::string> messages;  // What it sent, even if it then died.
  std::string death;   // "Segmentation fault", "exit status 3", or "" for exit status 0.
  std::string output;  // The last of its standard output and error.
};

using Send = std::function<void(const std::string&)>;

inline constexpr std::string_view kHang = "no result within --timeout";

/// From now on, Ctrl-C and SIGTERM kill the child and make `RunInChild` fail, but spare this
/// process. A second one does not.
void CatchInterrupts();

/// Forks, so the caller must have no other thread, and must not have opened a GPU's driver. Past
/// `seconds` the child dies of `kHang`.
StatusOr<Ending> RunInChild(int seconds, const std::function<void(const Send&)>& body);

}  // namespace detfuse
