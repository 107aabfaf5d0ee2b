// The ONNX operators that detfuse imports.
#pragma once

#include "frontend/onnx/node.h"

namespace detfuse {

/// `If` is listed, but the importer does its work.
const OnnxRules& AllOnnxRules();

/// Its key in those rules.
std::string OperatorOf(const onnx::NodeProto& proto);

/// Builds the outputs of a supported node; perhaps not all of them. An input left out is null.
StatusOr<std::vector<Node*>> ImportNode(const onnx::NodeProto& proto, std::vector<Node*> inputs,
                                        ImportState& state);

}  // namespace detfuse
