// What a `detfuse_graph` holds.
#pragma once

#include <atomic>

#include "api/c/boundary.h"
#include "base/sources.h"
#include "ir/graph.h"

struct detfuse_graph {
  detfuse::StatusOr<detfuse::Node*> Find(detfuse_value value) const {
    const uint64_t index = static_cast<uint64_t>(value) - first;
    if (index >= values.size())
      return detfuse::InvalidArgumentError("the graph has no value ", value);
    return values[index];
  }
  detfuse::StatusOr<std::vector<detfuse::Node*>> Find(std::span<const detfuse_value> list) const {
    return detfuse::TryListOf(list, [&](detfuse_value value) { return Find(value); });
  }
  detfuse::Status Name(const detfuse::StatusOr<detfuse::Node*>& node, detfuse_value* value) {
    RETURN_IF_ERROR(node.status());
    *value = static_cast<detfuse_value>(first + values.size());
    values.push_back(*node);
    return {};
  }

  detfuse::Graph graph;
  bool no_pyramids = false;
  bool folds_views = true;  // As they are added.
  std::vector<detfuse::Node*> values;
  std::string source, last_type;
  detfuse::Sources sources = detfuse::Sources::InMemory();
  // Each graph numbers its values in a range of its own, so that another graph's are refused.
  static inline std::atomic<uint64_t> graphs = 0;
  const uint64_t first = ++graphs << 32;
};

namespace detfuse {

inline std::vector<std::string> Strings(const char* const* list) {
  std::vector<std::string> strings;
  for (; list && *list; ++list) strings.emplace_back(*list);
  return strings;
}

/// Without a folder, a model from memory may name no file.
inline Path FolderOrNone(const char* folder) {
  return folder && *folder ? folder : "/dev/null/(set the folder in the options)";
}

}  // namespace detfuse
