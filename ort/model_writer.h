// ONNX Runtime's graph as an ONNX file.
#pragma once

#include "ort/api.h"

namespace detfuse::ort {

/// The nodes keep the order of `GetNodes`. It states only what holds in every run: no two extents
/// share a name, and a weight that a run may replace is an input.
std::string WriteModel(Ort::ConstGraph graph);

}  // namespace detfuse::ort
