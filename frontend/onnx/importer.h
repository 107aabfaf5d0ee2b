// Imports the nodes of a cut one by one. It goes on past a node that fails, so that all the
// failures can be told at once, and the types of as many tensors as possible are known.
#pragma once

#include "frontend/onnx/cut.h"
#include "frontend/onnx/node.h"
#include "frontend/onnx/opaque.h"

namespace detfuse {

/// What the nodes before a tensor tell of it.
struct Inferred {
  Type type;
  std::optional<Shape> elements;  // If they follow from constants and shapes.
};
using InferredTensors = std::map<std::string, Inferred>;

/// For the tensors of `cut.from`. Files seldom give the shapes inside a model.
InferredTensors InferCut(const OnnxFile& file, const LoadOptions& options, const Cut& cut);

class Importer {
 public:
  struct Failure {
    const onnx::NodeProto* node;
    std::string message;                      // Empty if the operator is not supported.
    const onnx::NodeProto* holder = nullptr;  // The node in whose subgraph it is, if any.

    std::string Reason() const { return message.empty() ? "it is not supported" : message; }
  };

  /// `inferred` tells of the cut's inputs. The symbols in `pins` become those numbers.
  Importer(const OnnxFile& file, const LoadOptions& options, InferredTensors inferred = {},
           Bindings pins = {});

  /// `Start`, and then `Try` on each node. Fails only if an input is at fault.
  Status Run(const Cut& cut);
  Status Start(const Cut& cut);
  /// Whether the node was imported. If not, it is passed over.
  bool Try(const onnx::NodeProto& proto);
  /// Its results stand in as inputs if their types can be told, so that later nodes are tried.
  void PassOver(const onnx::NodeProto& proto);

  const Graph& graph() const { return graph_; }
  const Selections& selections() const { return state_.selections; }
  const std::vector<Failure>& failures() const { return failures_; }
  /// A tensor that the node reads, of which not even the rank is known.
  std::optional<std::string> FindUntyped(const onnx::NodeProto& proto) const;
  bool IsWeight(const std::string& name);
  /// For those of these tensors that were reached.
  InferredTensors Infer(const std::vector<std::string>& names);

  /// The graph, or one message for all the failures. Call it once.
  StatusOr<Graph> Finish(const Cut& cut);
  /// Describes the node whose rows `Finish` found in use apart, if it did.
  const std::string& stray() const { return stray_; }

 private:
  Dim FreshSymbol(std::string name);
  Dim Symbol(const std::string& name);
  StatusOr<Type> DeclaredType(const onnx::ValueInfoProto& info);
  StatusOr<Type> InputType(const std::string& name);
  Status AddInput(const std::string& name);
  std::optional<Shape> SizesIn(const std::string& name);
  StatusOr<Node*> Lookup(const std::string& name);
  /// The same, but not a float64 constant, which only an operator's rule may see.
  StatusOr<Node*> Find(const std::string& name);
  template <class Result>
  Result InScopeOf(const onnx::GraphProto& branch, const std::function<Result()>& work);
  StatusOr<std::vector<Node*>> Inline(const onnx::NodeProto& branching,
                                      const std::vector<Node*>& inputs);
  Status Add(const onnx::NodeProto& proto);
  void FindUnsupportedInside(const onnx::NodeProto& proto, const onnx::NodeProto& outermost);
  std::vector<Outline> OutlineBranch(const onnx::GraphProto& branch);
  std::vector<Outline> OutlineOf(const onnx::NodeProto& proto);
  Status DescribeFailures() const;

  const OnnxFile& file_;
  const LoadOptions& options_;
  InferredTensors inferred_;
  const Bindings pins_;
  std::set<std::string> cut_at_;
  Graph graph_;
  ImportState state_;
  absl::flat_hash_map<std::string, const onnx::TensorProto*> initializers_;
  absl::flat_hash_map<std::string, const onnx::ValueInfoProto*> declared_;
  absl::flat_hash_map<std::string, Node*> values_;
  absl::flat_hash_map<std::string, std::string> unbuilt_;  // Later outputs, and their nodes.
  std::set<std::string> lost_;  // What depends on a failure, and has no known type.
  absl::flat_hash_map<std::string, Dim> symbols_;
  std::set<std::string> taken_;
  std::vector<Failure> failures_;
  std::string stray_;
  bool nested_ = false;  // Within a branch.
};

}  // namespace detfuse
