// What to do about a model that is refused, in the words of the command.
#pragma once

#include "base/file.h"
#include "frontend/options.h"

namespace detfuse {

/// The flags for the shapes and the cut, as a shell must be given them.
std::string FlagsOf(const LoadOptions& options);

/// The lines that follow the reasons for which `ImportOnnx` refused these. There are none unless
/// nodes were at fault.
std::string AdviceFor(std::string_view bytes, const Path& path, const LoadOptions& options);

}  // namespace detfuse
