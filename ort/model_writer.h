// ONNX Runtime's graph as an ONNX file.
#pragma once

#include <map>

#include "ort/api.h"

namespace detfuse::ort {

/// Whether a plan for the CPU holds this weight as a constant, though a run may replace it. No
/// shape follows from the values of one.
bool IsReplaceableWeight(Ort::ConstValueInfo value);

struct WholeModel {
  std::string bytes;
  std::map<std::string, std::string_view> files;  // Its weights, in ONNX Runtime's own memory.
};

/// The nodes keep the order of `GetNodes`. It states only what holds in every run: no two extents
/// share a name, and a weight that a run may replace is an input. With `cpu`, those above also have
/// their initializers.
WholeModel WriteModel(Ort::ConstGraph graph, bool cpu);

/// Some of its nodes, as a model that ONNX Runtime loads once the constants among their inputs are
/// appended.
std::string WritePart(Ort::ConstGraph graph, const std::vector<Ort::ConstNode>& nodes,
                      const std::vector<std::string>& outputs);
void AppendWeight(std::string& model, const std::string& name, Ort::ConstValue value);

}  // namespace detfuse::ort
