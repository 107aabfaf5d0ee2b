#include "passes/analysis/choices.h"

#include "base/names.h"

namespace detfuse {

namespace {

Status CheckDisabled(const Graph& graph, const std::string& entry) {
  const size_t at = entry.find('@');
  if (at == std::string::npos) return {};
  const std::string rule = entry.substr(0, at), label = entry.substr(at + 1);
  std::set<std::string> labels;
  for (const Node& node : graph.nodes) {
    if (!node.is(OpKind::kConstant) || !LabelOf(node).empty()) labels.insert(NearestLabel(node));
  }
  if (labels.contains(label)) return {};
  return InvalidArgumentError("there is no node ", Quoted(label), " at which to disable ", rule,
                              NearNames(label, {labels.begin(), labels.end()}));
}

// The labels of the ops that the patterns name. A node of the model may have left no op.
StatusOr<std::set<std::string>> MatchLabels(const Graph& graph,
                                            const std::vector<std::string>& patterns,
                                            std::string_view purpose) {
  std::set<std::string> matched, in_use;
  if (patterns.empty()) return matched;
  std::map<std::string, std::string> labels = graph.sources;
  for (const Node& node : graph.nodes) {
    if (node.leaf()) continue;
    in_use.insert(LabelOf(node));
    for (const std::string& name : {node.source, node.name})
      labels.try_emplace(name, LabelOf(node));
  }
  labels.erase("");
  RETURN_IF_ERROR(
      CheckPatterns(patterns, ListOf(labels, [](auto& it) { return it.first; }), purpose));
  for (const std::string& pattern : patterns) {
    for (const auto& [name, label] : labels) {
      if (Matches(pattern, name) && in_use.contains(label)) matched.insert(label);
    }
  }
  return matched;
}

}  // namespace

bool Choices::Disables(std::string_view rule, const Node& node) const {
  return disabled_.contains(rule) || disabled_.contains(Cat(rule, "@", NearestLabel(node)));
}

bool Choices::Allows(std::string_view rule, const Node& node) const {
  if (Disables(rule, node)) return false;
  const std::string rewrite = Cat(rule, "@", NearestLabel(node));
  if (made_.contains(rewrite)) return true;
  if (std::ssize(made_) >= budget_) return false;
  made_.insert(rewrite);
  if (on_rewrite_) on_rewrite_(rewrite);
  return true;
}

StatusOr<Choices> Choices::Resolve(const Graph& graph, const PassOptions& options) {
  Choices choices;
  choices.disabled_ = {options.disable.begin(), options.disable.end()};
  choices.budget_ = options.max_rewrites;
  choices.on_rewrite_ = options.on_rewrite;
  for (const std::string& entry : options.disable) RETURN_IF_ERROR(CheckDisabled(graph, entry));
  ASSIGN_OR_RETURN(choices.excluded_, MatchLabels(graph, options.exclude, "exclude"));
  ASSIGN_OR_RETURN(choices.kept_, MatchLabels(graph, options.keep_fp32, "keep in fp32"));
  return choices;
}

}  // namespace detfuse
