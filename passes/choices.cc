#include "passes/choices.h"

#include <fnmatch.h>

#include <algorithm>

#include "runtime/near_names.h"

namespace detfuse {

StatusOr<Choices> Choices::Resolve(const Graph& graph, const PassOptions& options) {
  Choices choices;
  choices.disabled_ = {options.disable.begin(), options.disable.end()};
  for (const std::string& rule : options.disable) {
    if (std::ranges::count(kRules, rule) > 0) continue;
    return Invalid("there is no rule ", Quoted(rule), " to disable",
                   NearNames(rule, {std::begin(kRules), std::end(kRules)}), ". The rules are ",
                   Join(kRules, ", "));
  }
  if (options.exclude.empty()) return choices;

  std::map<std::string, std::string> labels = graph.sources;
  for (const Node& node : graph.nodes) {
    if (node.is(OpKind::kInput) || node.is(OpKind::kConstant)) continue;
    for (const std::string& name : {node.source, node.name})
      labels.try_emplace(name, LabelOf(node));
  }
  labels.erase("");
  for (const std::string& pattern : options.exclude) {
    std::vector<std::string> others;
    for (const auto& [name, label] : labels) {
      if (name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0) {
        choices.excluded_.insert(label);
      } else {
        others.push_back(name);
      }
    }
    if (others.size() == labels.size()) {
      return Invalid("no node to exclude matches ", Quoted(pattern),
                     NearNames(pattern, std::move(others)));
    }
  }
  return choices;
}

}  // namespace detfuse
