#include "passes/analysis/levels.h"

#include <algorithm>

namespace detfuse {

void AssignLevels(std::vector<Vertex>& vertices) {
  for (Vertex& vertex : vertices) {
    const bool host = vertex.role == Role::kHost;
    vertex.level = 0;
    for (const size_t i : vertex.operands)
      vertex.level = std::max(vertex.level, vertices[i].level + int{host && vertices[i].inside});
    const bool follows = std::ranges::any_of(vertex.operands, [&](size_t i) {
      return vertices[i].inside && vertices[i].level == vertex.level;
    });
    vertex.inside = !host && (follows || vertex.role == Role::kHeavy);
  }
}

}  // namespace detfuse
