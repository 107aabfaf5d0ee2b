// What the caller may ask of a model as it is loaded.
#pragma once

#include "ir/graph.h"

namespace detfuse {

struct LoadOptions {
  /// Shapes that replace those which the model gives its inputs.
  std::map<std::string, Shape> shapes = {};
  /// Tensors that become inputs, and that become the outputs. An entry that names no tensor is read
  /// as a list with commas.
  std::vector<std::string> from = {}, to = {};
  /// The types of the tensors that will be given, for an input of which the model does not tell.
  std::map<std::string, Type> samples = {};
  /// Stand for files of external data. A graph may point into them.
  std::map<std::string, std::string_view> files = {};
  /// How an image input comes from 8-bit frames, in the words that `ParsePixels` reads.
  std::optional<std::string> pixels = {};

  bool cuts() const { return !from.empty() || !to.empty(); }
};

/// The tensors among `known` that `entries` name. Any other name is an error, with near ones.
StatusOr<std::vector<std::string>> FindTensors(const std::vector<std::string>& entries,
                                               const std::set<std::string>& known);

/// Cuts and reshapes a graph that was read as text. Groups and lanes go if anything changes, since
/// they were chosen for the old graph.
Status ApplyLoadOptions(Graph& graph, const LoadOptions& options);

}  // namespace detfuse
