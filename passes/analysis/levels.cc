#include "passes/analysis/levels.h"

#include <algorithm>

namespace detfuse {

void AssignStages(std::vector<Vertex>& vertices) {
  for (Vertex& vertex : vertices) {
    const bool host = vertex.role == Role::kHost;
    vertex.stage = 0;
    for (const size_t i : vertex.operands)
      vertex.stage = std::max(vertex.stage, vertices[i].stage + int{host && vertices[i].inside});
    const bool follows = std::ranges::any_of(vertex.operands, [&](size_t i) {
      return vertices[i].inside && vertices[i].stage == vertex.stage;
    });
    vertex.inside = !host && (follows || vertex.role == Role::kHeavy);
  }
}

}  // namespace detfuse
