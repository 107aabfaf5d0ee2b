// Partitions a whole ONNX model into parts that compile, and the rest.
#pragma once

#include "frontend/onnx/capability.h"

namespace detfuse {

struct OnnxPart {
  std::vector<size_t> nodes;             // Their places in the file.
  std::map<std::string, int> operators;  // How many of each.
  std::vector<std::string> from, to;     // As in `LoadOptions`.
  /// Its ports have the tensors' names. It may need fewer inputs than its nodes read.
  Graph graph;
  std::vector<Condition> guards;  // A call that breaks one must be the host's.
};

/// The nodes that the host runs between two parts, constants aside.
struct OnnxGap {
  std::map<std::string, int> operators;  // How many of each.
  std::set<std::string> refused;         // The operators among them that `left` explains.
  std::vector<std::string> reads, makes;
};

struct OnnxPartition {
  std::vector<OnnxPart> parts;    // In an order in which they can run.
  std::vector<std::string> left;  // Why the other nodes are in none.
  size_t imported = 0;            // As in `OnnxFile`.
  std::vector<OnnxGap> gaps;      // One before each part, and one after the last.
  std::vector<std::string> inputs, outputs;
};

StatusOr<OnnxPartition> PartitionOnnx(std::string_view bytes, const Path& folder,
                                      const LoadOptions& load,
                                      const PartitionOptions& options = {});

}  // namespace detfuse
