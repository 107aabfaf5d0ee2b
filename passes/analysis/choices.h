// What the user has ruled out: rules by name, nodes by pattern, and rewrites past a count.
#pragma once

#include "ir/graph.h"
#include "passes/analysis/options.h"

namespace detfuse {

/// The optional rewrites of the passes. Each back end has rules of its own.
inline constexpr std::string_view kPassRules[] = {
    "pyramid",         "flatten-conv",  "fold-constants",  "cse",
    "group-norm",      "fold-pad",      "box-lists",       "move-views",
    "fold-batch-norm", "sibling-convs", "concat-in-place", "fuse",
    "prologue",        "lanes",         "chain",           "limit-selections"};

class Choices {
 public:
  /// A node or a pattern that matches nothing is an error.
  static StatusOr<Choices> Resolve(const Graph& graph, const PassOptions& options);

  bool Excludes(const Node& node) const { return excluded_.contains(LabelOf(node)); }
  const std::set<std::string>& excluded() const { return excluded_; }
  bool KeepsFp32(const Node& node) const { return kept_.contains(LabelOf(node)); }
  const std::set<std::string>& kept() const { return kept_; }

  bool Disables(std::string_view rule, const Node& node) const;
  /// Asked about a rewrite that is possible: one rule at one of the model's nodes. The first
  /// question counts against the budget, and later ones get the same answer.
  bool Allows(std::string_view rule, const Node& node) const;

 private:
  std::set<std::string> excluded_, kept_;
  std::set<std::string, std::less<>> disabled_;
  int64_t budget_ = 0;
  std::function<void(const std::string&)> on_rewrite_;
  mutable std::set<std::string> made_;
};

}  // namespace detfuse
