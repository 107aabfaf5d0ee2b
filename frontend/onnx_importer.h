// Imports the nodes of a cut one by one. It goes on past a node that fails, so that all the
// failures can be told at once, and the types of as many tensors as possible are known.
#pragma once

#include "frontend/onnx_cut.h"
#include "frontend/onnx_node.h"
#include "passes/decision.h"

namespace detfuse {

class Importer {
 public:
  struct Failure {
    const onnx::NodeProto* node;
    std::string message;                      // Empty if the operator is not supported.
    const onnx::NodeProto* holder = nullptr;  // The node in whose subgraph it is, if any.
  };

  /// `inferred` has the types of tensors of `cut.from`, where the nodes before them tell.
  Importer(const OnnxFile& file, const LoadOptions& options,
           std::map<std::string, Type> inferred = {});

  /// Fails only if an input is at fault.
  Status Run(const Cut& cut);

  const std::vector<Failure>& failures() const { return failures_; }
  /// The types of those of these tensors that were reached.
  std::map<std::string, Type> TypesOf(const std::set<std::string>& names);

  /// The graph, or one message for all the failures.
  StatusOr<Graph> Finish(const Cut& cut, std::vector<Refusal>& refusals) &&;

 private:
  Dim FreshSymbol(std::string name);
  Dim Symbol(const std::string& name);
  StatusOr<Type> DeclaredType(const onnx::ValueInfoProto& info);
  StatusOr<Type> InputType(const std::string& name);
  StatusOr<Node*> Find(const std::string& name);
  StatusOr<std::vector<Node*>> Inline(const onnx::NodeProto& branching,
                                      const std::vector<Node*>& inputs);
  Status Add(const onnx::NodeProto& proto, bool nested);
  void FindUnsupportedInside(const onnx::NodeProto& proto, const onnx::NodeProto& outermost);
  void Lose(const onnx::NodeProto& proto);
  Status DescribeFailures() const;

  const OnnxFile& file_;
  const LoadOptions& options_;
  std::map<std::string, Type> inferred_;
  std::set<std::string> cut_at_;
  Graph graph_;
  ImportState state_;
  absl::flat_hash_map<std::string, const onnx::TensorProto*> initializers_;
  absl::flat_hash_map<std::string, const onnx::ValueInfoProto*> declared_;
  absl::flat_hash_map<std::string, Node*> values_;
  absl::flat_hash_map<std::string, std::string> unbuilt_;  // Later outputs, and their nodes.
  std::set<std::string> lost_;  // What depends on a failure, and has no declared type.
  absl::flat_hash_map<std::string, Dim> symbols_;
  std::set<std::string> taken_;
  std::vector<Failure> failures_;
};

}  // namespace detfuse
