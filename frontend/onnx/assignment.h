// `x[..., 2:4] = y`, which exporters write as a ScatterND by the coordinates of the slice.
#pragma once

#include "frontend/onnx/node.h"

namespace detfuse {

/// The result of a ScatterND as slices and concats, or null unless its indices can be proved to
/// list one box of the data in row-major order.
StatusOr<Node*> AssignSlice(const Import& node);

}  // namespace detfuse
