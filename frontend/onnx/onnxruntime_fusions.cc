#include <numeric>

#include "frontend/onnx/onnxruntime.h"

namespace detfuse {

std::vector<std::vector<size_t>> QuantisedUnits(const std::vector<const onnx::NodeProto*>& nodes) {
  std::vector<size_t> leaders(nodes.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader = [&](size_t i) {
    while (leaders[i] != i) i = leaders[i] = leaders[leaders[i]];
    return i;
  };
  // For each tensor that a quantiser would take into a unit, the nodes that would join it.
  absl::flat_hash_map<std::string, std::vector<size_t>> makers;
  absl::flat_hash_map<std::string, size_t> dequantisers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const onnx::NodeProto& node = *nodes[i];
    if (node.op_type == "Shape") continue;
    std::vector<size_t> run;
    for (const std::string& name : node.input) {
      if (!dequantisers.contains(name)) continue;
      leaders[leader(dequantisers.at(name))] = leader(i);
      run = {i};
    }
    const auto before = node.input.empty() ? makers.end() : makers.find(node.input[0]);
    if (before != makers.end() && node.op_type == "QuantizeLinear") {
      for (const size_t k : before->second) leaders[leader(k)] = leader(i);
    } else if (before != makers.end() && before->second.size() == 1 &&
               (node.op_type == "Relu" || node.op_type == "Clip")) {
      run = {before->second[0], i};
    }
    for (const std::string& name : node.output) {
      if (name.empty() || node.op_type == "QuantizeLinear") continue;
      if (node.op_type == "DequantizeLinear") dequantisers[name] = i;
      if (!run.empty()) makers[name] = run;
    }
  }
  std::map<size_t, std::vector<size_t>> units;
  for (size_t i = 0; i < nodes.size(); ++i) units[leader(i)].push_back(i);
  std::erase_if(units, [](const auto& unit) { return unit.second.size() == 1; });
  return ListOf(units, [](const auto& unit) { return unit.second; });
}

}  // namespace detfuse
