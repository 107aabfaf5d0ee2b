// Divides a model between plans and the framework that runs the rest. ONNX and PyTorch share it.
#pragma once

#include <cstddef>
#include <vector>

namespace detfuse {

enum class Role {
  kHost,   // Only the framework can run it.
  kLight,  // A plan can, and does when that costs no hand-over.
  kHeavy,  // It is worth a plan by itself.
};

struct Vertex {
  Role role = Role::kHost;
  std::vector<size_t> operands;  // Earlier vertices.
  int stage = 0;                 // How many plans must have run before it.
  bool inside = false;           // Whether the plan of its stage holds it.
};

/// Sets each vertex's stage, as early as can be. The plan of a stage holds its heavy vertices and
/// the light ones that follow from them there, so no plan needs a result of its own by way of the
/// framework. Any other light vertex may run on either side.
void AssignStages(std::vector<Vertex>& vertices);

}  // namespace detfuse
