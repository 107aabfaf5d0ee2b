// Orders a model's operators into levels, each of which has one plan at most.
#pragma once

#include <cstddef>
#include <vector>

namespace detfuse {

enum class Role {
  kHost,   // Only the host can run it.
  kLight,  // A plan can, and does when that costs no hand-over.
  kHeavy,  // It is worth a plan by itself.
};

struct Vertex {
  Role role = Role::kHost;
  std::vector<size_t> operands;  // Earlier vertices.
  int level = 0;                 // How many plans must have run before it.
  bool inside = false;           // Whether the plan of its level holds it.
};

/// Sets each vertex's level, as early as can be. The plan of a level holds its heavy vertices and
/// the light ones that follow from them there, so no plan needs a result of its own by way of the
/// host. Any other light vertex may run on either side.
void AssignLevels(std::vector<Vertex>& vertices);

}  // namespace detfuse
