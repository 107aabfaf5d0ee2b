// What libdetfuse offers its Python package, which is built with it: the `partition` pass, for a
// graph that is built op by op. It is not installed.
#pragma once

#include "api/include/detfuse/detfuse.h"
#include "passes/partition.h"

extern "C" {

/// One result of what only the host can compute. Its `type` may hold new symbols.
DETFUSE_API detfuse_status* detfuse_graph_add_opaque(detfuse_graph* graph,
                                                     const detfuse_value* operands, size_t count,
                                                     const char* type, detfuse_value* value);

/// The model's values are the graph's nodes. Each part's ports are named by their places.
DETFUSE_API detfuse_status* detfuse_graph_partition(const detfuse_graph* graph,
                                                    const detfuse::HostModel* model,
                                                    detfuse::Partition* partition);
}
