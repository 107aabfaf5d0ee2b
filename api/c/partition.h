// What libdetfuse offers its Python package, which is built with it: above all the `partition`
// pass, for a graph that is built op by op. It is not installed. `passes/partition.h` tells what
// the fields mean.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "api/include/detfuse/detfuse.h"
#include "runtime/dim.h"

namespace detfuse {

struct TracedModel {
  /// Its value or 0, whether the host holds it channels-last, and whether it is wanted.
  using Tensor = std::tuple<detfuse_value, bool, bool>;
  /// Its `detfuse_role`, operands and results.
  using Operator = std::tuple<int, std::vector<size_t>, std::vector<size_t>>;

  std::vector<Tensor> tensors;
  std::vector<Operator> operators;
  std::unordered_map<std::string, Dim> solved;
};

struct TracedPartition {
  struct Part {
    detfuse_graph* graph;  // The caller's to release.
    int level;
    std::vector<size_t> operators, inputs, outputs;
    Shape sizes;
  };
  /// Its level, whether the host runs it, and why no part could hold it.
  using Place = std::tuple<int, bool, std::string>;

  std::vector<Part> parts;
  std::vector<Place> places;
};

}  // namespace detfuse

extern "C" {

/// An empty graph whose views stay as they are added, as the pass needs.
DETFUSE_API detfuse_status* detfuse_graph_create_unfolded(detfuse_graph** graph);

/// One result of what only the host can compute. Its `type` may hold new symbols.
DETFUSE_API detfuse_status* detfuse_graph_add_opaque(detfuse_graph* graph,
                                                     const detfuse_value* operands, size_t count,
                                                     const char* type, detfuse_value* value);

DETFUSE_API detfuse_status* detfuse_graph_partition(const detfuse_graph* graph,
                                                    const detfuse::TracedModel* model,
                                                    detfuse::TracedPartition* partition);

/// `detfuse_compile`, for a graph that is not needed again. It frees each weight as the plan takes
/// it, and gives the freed heap back to the system.
DETFUSE_API detfuse_status* detfuse_graph_compile_and_clear(detfuse_graph* graph,
                                                            const detfuse_compile_options* options,
                                                            detfuse_plan** plan);
}
