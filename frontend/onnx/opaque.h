// The rules that import a node as opaque, so that those after it can still be imported.
#pragma once

#include "frontend/onnx/node.h"

namespace detfuse {

/// Partial types, for as many of the first results as the operator's definition tells. What only a
/// run can tell is a new symbol. An input that has no type is null.
std::vector<Type> OpaqueTypes(Import node);

}  // namespace detfuse
