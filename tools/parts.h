// How `explain` shows a model that cannot be imported whole.
#pragma once

#include "base/file.h"
#include "frontend/options.h"

namespace detfuse {

/// Prints nothing unless it is an ONNX model with a part that would compile.
void PrintParts(const Path& model, const LoadOptions& options, bool json);

}  // namespace detfuse
