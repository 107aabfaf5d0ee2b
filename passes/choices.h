// What the user has ruled out: rules by name, and nodes by pattern.
#pragma once

#include "ir/graph.h"
#include "passes/options.h"

namespace detfuse {

/// Every optional rewrite, and every kernel family that has a slower one behind it.
inline constexpr std::string_view kRules[] = {"pyramid",
                                              "flatten-conv",
                                              "fold-constants",
                                              "cse",
                                              "group-norm",
                                              "fold-pad",
                                              "box-lists",
                                              "move-views",
                                              "fold-batch-norm",
                                              "sibling-convs",
                                              "concat-in-place",
                                              "fuse",
                                              "prologue",
                                              "lanes",
                                              "conv_mma",
                                              "conv_tiled",
                                              "conv_depthwise",
                                              "conv_winograd",
                                              "conv_packed",
                                              "roi_align",
                                              "conv_wgmma",
                                              "split-k",
                                              "chain"};

class Choices {
 public:
  /// A rule or a pattern that matches nothing is an error.
  static StatusOr<Choices> Resolve(const Graph& graph, const PassOptions& options);

  bool Excludes(const Node& node) const { return excluded_.contains(LabelOf(node)); }
  bool Disables(std::string_view rule) const { return disabled_.contains(rule); }

 private:
  std::set<std::string, std::less<>> excluded_, disabled_;
};

}  // namespace detfuse
