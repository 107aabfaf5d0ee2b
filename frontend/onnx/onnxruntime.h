// What the provider must know of ONNX Runtime: where it computes an operator in a way of its own,
// and where it would be as fast as a plan. Each check fails with the reason to leave it the work.
#pragma once

#include "frontend/onnx/importer.h"
#include "passes/partition.h"

namespace detfuse {

/// What a call must meet for ONNX Runtime to agree with `made`, the nodes that `importer` has just
/// made of `proto`. Fails if ordinary calls may not.
StatusOr<std::vector<Condition>> OnnxRuntimeGuards(const onnx::NodeProto& proto, const Nodes& made,
                                                   Importer& importer);

/// The places of the nodes that ONNX Runtime may make one 8-bit kernel, if it has them all: an
/// operator, the dequantisers that it reads, and the quantisers of its results with any `Relu` or
/// `Clip` before them.
std::vector<std::vector<size_t>> QuantisedUnits(const std::vector<const onnx::NodeProto*>& nodes);

/// The sizes of the weights that a run may replace, by name.
using Replaceable = std::map<std::string, int64_t>;

/// For the nodes that were made of one operator. It fails for a kernel so slow that a part should
/// end there.
Status CheckKernelSpeed(const Nodes& made, bool cpu, const Replaceable& replaceable);

/// For a whole part, on the CPU. If it would lose on small inputs, it adds a guard against those.
/// `edges` are the model's own inputs and outputs, and each run must compare the part's
/// `replaceable` weights with those of the plan.
Status CheckPartSpeed(Part& part, const std::set<std::string>& edges,
                      const Replaceable& replaceable);

}  // namespace detfuse
