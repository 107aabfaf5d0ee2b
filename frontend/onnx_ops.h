// The ONNX operators that detfuse imports.
#pragma once

#include "frontend/onnx_tensor.h"
#include "ir/builder.h"

namespace detfuse {

/// An error that lists the supported operators, unless `proto` is one of them.
Status CheckSupported(const onnx::NodeProto& proto);

/// Builds the first output of a supported node. An input that was left out is null.
StatusOr<Node*> ImportNode(const onnx::NodeProto& proto, const std::vector<Node*>& inputs,
                           int opset, Builder& builder, TensorImporter& tensors);

}  // namespace detfuse
