// Adds nodes to a graph, inferring their types and refusing any that could never run.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace detfuse {

class Builder {
 public:
  /// Appends to `graph`, or inserts before `position`.
  explicit Builder(Graph& graph) : Builder(graph, graph.nodes.end()) {}
  Builder(Graph& graph, Graph::Position position) : graph_(graph), position_(position) {}

  Graph& graph() const { return graph_; }
  /// The source of the nodes added from now on.
  void set_source(std::string source) { source_ = std::move(source); }

  StatusOr<Node*> Input(std::string name, Type type);
  Node* Constant(Tensor value, std::string name = "");
  /// One result of something that only the host can compute.
  StatusOr<Node*> Opaque(std::vector<Node*> operands, Type type);
  /// Attributes left out take their defaults. The result is row-major and, unless `dtype` or the
  /// op says otherwise, of its data operand's type.
  StatusOr<Node*> Add(const OpDef& op, std::vector<Node*> operands, Attributes attributes = {},
                      std::optional<DType> dtype = {});
  /// Adds a node that is complete but for its shape.
  StatusOr<Node*> Insert(Node node);

 private:
  Graph& graph_;
  Graph::Position position_;
  std::string source_;
};

}  // namespace detfuse
