// The calls for the Python package. The runtime library leaves this file out.
#include "api/c/partition.h"

#include "api/c/graph.h"
#include "ir/builder.h"
#include "ir/type_parser.h"

using namespace detfuse;

namespace {

// By their places, so that parts that differ only in their weights have the same ports.
void NamePorts(Graph& graph) {
  int inputs = 0, outputs = 0;
  for (Node& node : graph.nodes) {
    if (node.is(OpKind::kInput)) node.name = Cat("input", inputs++);
  }
  for (Output& output : graph.outputs) output.name = Cat("output", outputs++);
}

}  // namespace

detfuse_status* detfuse_graph_add_opaque(detfuse_graph* graph, const detfuse_value* operands,
                                         size_t count, const char* type, detfuse_value* value) {
  return Guard(__func__, {graph, type, value}, [&]() -> Status {
    ASSIGN_OR_RETURN(const std::vector<Node*> nodes, graph->Find({operands, count}));
    ASSIGN_OR_RETURN(const Type parsed, ParseType(type));
    return graph->Name(Builder(graph->graph).Opaque(nodes, parsed), value);
  });
}

detfuse_status* detfuse_graph_partition(const detfuse_graph* graph, const HostModel* model,
                                        Partition* partition) {
  return Guard(__func__, {graph, model, partition}, [&]() -> Status {
    ASSIGN_OR_RETURN(*partition, PartitionGraph(graph->graph, *model));
    for (Part& part : partition->parts) NamePorts(part.graph);
    return {};
  });
}
