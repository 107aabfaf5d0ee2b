// Imports the nodes of a cut one by one. One that fails becomes opaque, so that all the failures
// can be told at once, and the rest can be partitioned.
#pragma once

#include "frontend/onnx/branches.h"
#include "frontend/onnx/cut.h"
#include "frontend/onnx/node.h"
#include "passes/analysis/translator.h"

namespace detfuse {

/// The start of a failure to import a node that reads a tensor of which not even the rank is known.
inline constexpr char kUntyped[] = "nothing tells the rank and type of ";

class Importer {
 public:
  /// `for_partition` is as in `ImportState`.
  Importer(const OnnxFile& file, const LoadOptions& options, bool for_partition = false);

  /// `Start`, and then `Try` on each node. Fails only if an input is at fault.
  Status Run(const Cut& cut);
  Status Start(const Cut& cut);
  /// The ops that were made of the node. If it fails, its results are opaque.
  StatusOr<Nodes> Try(const onnx::NodeProto& proto);
  /// Makes the results of an imported node opaque. If the host's results are `alike`, they keep
  /// their types, and lists of sizes stay known.
  void Hide(const onnx::NodeProto& proto, bool alike);

  const Graph& graph() const { return graph_; }
  /// Null if the tensor has no type in the IR.
  Node* ValueOf(const std::string& name) { return Find(name).value_or(nullptr); }

  /// The graph, or one message for all the failures. Call it once.
  StatusOr<Graph> Finish(const Cut& cut);

 private:
  struct Failure {
    const onnx::NodeProto* node;
    std::string message;  // Empty if the operator is not supported.
  };

  Dim Symbol(const std::string& name);
  StatusOr<Type> DeclaredType(const onnx::ValueInfoProto& info);
  StatusOr<Type> InputType(const std::string& name, const Node* inferred);
  Status AddInput(const std::string& name, const Node* inferred, ExtentTranslator& translator);
  StatusOr<Node*> Lookup(const std::string& name);
  /// The same, but not a float64 constant, which only an operator's rule may see.
  StatusOr<Node*> Find(const std::string& name);
  auto InScopeOf(const onnx::GraphProto& branch, const auto& work);
  Nodes NodesFrom(size_t position) const;
  StatusOr<Branch> AddBranch(const onnx::NodeProto& branching, const std::string& name);
  StatusOr<std::vector<Node*>> Inline(const onnx::NodeProto& branching,
                                      const std::vector<Node*>& inputs);
  Status Add(const onnx::NodeProto& proto);
  StatusOr<Nodes> AddOrNoteFailure(const onnx::NodeProto& proto);
  std::vector<Type> TypesOfBranches(const onnx::NodeProto& branching);
  void AddOpaque(const onnx::NodeProto& proto);
  void FindUnsupportedInside(const onnx::NodeProto& proto);
  Status DescribeFailures() const;

  const OnnxFile& file_;
  const LoadOptions& options_;
  std::set<std::string> cut_at_;
  Graph graph_;
  ImportState state_;
  absl::flat_hash_map<std::string, const onnx::TensorProto*> initializers_;
  absl::flat_hash_map<std::string, const onnx::ValueInfoProto*> declared_;
  absl::flat_hash_map<std::string, StatusOr<Node*>> values_;  // Or why a later output has none.
  std::set<std::string> lost_;  // What depends on a failure, and has no known type.
  absl::flat_hash_map<std::string, Dim> symbols_;
  std::vector<Failure> failures_;
  bool nested_ = false;  // Within a branch.
};

/// Lets a model of 16-bit floats keep fp32 between its nodes.
void AllowExcessPrecision(Graph& graph);

/// Imports the nodes that the outputs depend on. `path` is the model's file or, if it has none, the
/// folder of its external data.
StatusOr<Graph> ImportOnnx(std::string_view bytes, const Path& path, const LoadOptions& options);

}  // namespace detfuse
