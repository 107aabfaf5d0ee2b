// Copies a piece of a graph into a graph of its own, whose symbols are extents of its own inputs,
// its own counts, and those of the whole graph's definitions that follow from its inputs.
#pragma once

#include "ir/builder.h"
#include "passes/analysis/translator.h"

namespace detfuse {

using Substitution = std::unordered_map<std::string, Dim>;

class Extractor {
 public:
  /// `solved` replaces symbols of the whole graph, and `pins` symbols of the piece.
  explicit Extractor(const Graph& whole, Substitution solved = {}, Bindings pins = {});
  Extractor(const Extractor&) = delete;

  /// The shape of an input that has these extents: each that varies is one symbol.
  Shape Declare(const std::string& input, const Shape& outer);
  /// Makes `value` an input, of its own shape unless one is given.
  Status AddInput(const Node& value, const std::string& name, Layout layout,
                  const std::optional<Shape>& shape = {});
  /// Whether it is a list whose length was solved. Added after the inputs that tell that length, it
  /// is reshaped to it.
  bool HasSolvedLength(const Node& value) const;

  /// Copies a node whose operands have their copies, and infers its shape anew.
  StatusOr<Node*> Copy(const Node& node);
  /// It repeats the definitions that it needs.
  std::optional<Dim> Translate(const Dim& outer);
  /// The extents that the node's attributes read, and that do not follow from what the piece has.
  Shape Unknown(const Node& node);

  Graph graph;
  Builder builder{graph};
  NodeMap<Node*> copies;  // By the whole graph's nodes.

 private:
  Dim Solve(const Dim& outer) const { return solved_.empty() ? outer : outer.Substitute(solved_); }
  Shape Solve(const Shape& outer) const;
  bool IsSolvedLength(const Shape& shape, size_t axis) const;
  void Learn(const Node& value, Node* copy);
  void RepeatDefinitions(const Dim& outer);

  const std::vector<Definition> definitions_;  // The whole graph's.
  const Substitution solved_;
  const Bindings pins_;
  ExtentTranslator translator_;
  std::map<std::string, Dim> declared_;  // By the outer extent's text.
  std::set<std::string> symbols_;
};

}  // namespace detfuse
