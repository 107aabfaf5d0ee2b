// Divides a model at the nodes that cannot be imported.
#pragma once

#include "frontend/onnx.h"
#include "frontend/onnx_cut.h"

namespace detfuse {

/// The `count` largest parts between the nodes that `failed` and those that index by data. No part
/// needs, by way of another node, a result of its own.
std::vector<Part> Partition(const Cut& cut, std::set<const onnx::NodeProto*> failed, size_t count);

}  // namespace detfuse
