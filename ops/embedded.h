// The device code that is built into detfuse. `tools/embed.cc` generates the table.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace detfuse {

/// By path: each `.cuh` and `.cu` file; and for each `.cu` file, `PATH.ptx` and `PATH.sm_NN` for
/// the architectures that the build's NVRTC knew.
using DeviceFiles = std::map<std::string, std::string_view, std::less<>>;
const DeviceFiles& EmbeddedFiles();

/// `source` with each `#include "PATH"` replaced, once, by that one of `files`.
std::string InlineIncludes(std::string_view source, const DeviceFiles& files);

}  // namespace detfuse
