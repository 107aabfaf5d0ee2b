// The calls for the Python package. The runtime library leaves this file out.
#include "api/c/partition.h"

#include "api/c/graph.h"
#include "ir/builder.h"
#include "ir/type_parser.h"
#include "passes/partition.h"

using namespace detfuse;

namespace {

StatusOr<HostModel> Describe(const detfuse_graph& graph, const TracedModel& traced) {
  HostModel model{.solved = traced.solved, .exclusive = false};
  for (const auto& [value, channels_last, wanted] : traced.tensors) {
    ASSIGN_OR_RETURN(const Node* node, value != 0 ? graph.Find(value) : StatusOr<Node*>(nullptr));
    model.tensors.push_back({Cat("tensor", model.tensors.size()), node,
                             channels_last ? Layout::kChannelsLast : Layout::kRowMajor, wanted});
  }
  for (const auto& [role, operands, results] : traced.operators)
    model.operators.push_back({static_cast<Role>(role), operands, results});
  return model;
}

// By their places, so that parts that differ only in their weights have the same ports.
void NamePorts(Graph& graph) {
  int inputs = 0, outputs = 0;
  for (Node& node : graph.nodes) {
    if (node.is(OpKind::kInput)) node.name = Cat("input", inputs++);
  }
  for (Output& output : graph.outputs) output.name = Cat("output", outputs++);
}

}  // namespace

detfuse_status* detfuse_graph_create_unfolded(detfuse_graph** graph) {
  return Guard(__func__, {Result(graph)}, [&] {
    *graph = new detfuse_graph{.folds_views = false};
    return OkStatus();
  });
}

detfuse_status* detfuse_graph_add_opaque(detfuse_graph* graph, const detfuse_value* operands,
                                         size_t count, const char* type, detfuse_value* value) {
  return Guard(__func__, {graph, type, value}, [&]() -> Status {
    ASSIGN_OR_RETURN(const std::vector<Node*> nodes, graph->Find({operands, count}));
    ASSIGN_OR_RETURN(const Type parsed, ParseType(type));
    return graph->Name(Builder(graph->graph).Opaque(nodes, parsed), value);
  });
}

detfuse_status* detfuse_graph_partition(const detfuse_graph* graph, const TracedModel* model,
                                        TracedPartition* partition) {
  return Guard(__func__, {graph, model, partition}, [&]() -> Status {
    ASSIGN_OR_RETURN(HostModel described, Describe(*graph, *model));
    ASSIGN_OR_RETURN(Partition made, PartitionGraph(graph->graph, std::move(described)));
    for (const auto& [level, on_host, reason] : made.places)
      partition->places.emplace_back(level, on_host, reason);
    for (Part& part : made.parts) {
      NamePorts(part.graph);
      partition->parts.push_back({new detfuse_graph{.graph = std::move(part.graph)}, part.level,
                                  part.operators, part.inputs, part.outputs, part.sizes});
    }
    return {};
  });
}
