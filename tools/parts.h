// What `explain` shows of a model that cannot be imported whole.
#pragma once

#include "frontend/onnx.h"

namespace detfuse {

void PrintParts(const std::vector<Part>& parts, bool json);

}  // namespace detfuse
