// ONNX Runtime's graph as an ONNX file.
#pragma once

#include "ort/api.h"

namespace detfuse::ort {

/// Whether a plan for the CPU holds this weight as a constant, though a run may replace it. No
/// shape follows from the values of one.
bool IsReplaceableWeight(Ort::ConstValueInfo value);

/// The nodes keep the order of `GetNodes`. It states only what holds in every run: no two extents
/// share a name, and a weight that a run may replace is an input. With `cpu`, those above also have
/// their initializers.
std::string WriteModel(Ort::ConstGraph graph, bool cpu);

/// Some of its nodes, as a model that ONNX Runtime loads.
std::string WritePart(Ort::ConstGraph graph, const std::vector<Ort::ConstNode>& nodes,
                      const std::vector<std::string>& outputs);

}  // namespace detfuse::ort
