// The kernels that are compiled when detfuse is built, so that they need no NVRTC to run.
#pragma once

#include "ir/graph.h"
#include "runtime/plan.h"

namespace detfuse {

/// A launch, and the code that it needs.
struct Kernel {
  Module module;  // With source alone if it has yet to be compiled for this architecture.
  Launch launch;
  std::vector<Condition> guard = {};  // Beside that of its schedule.
  std::string role = {};              // If it is not simply its family's kernel.
};

/// A launch of one of the CPU's hand-written kernels, which are part of detfuse itself.
inline Kernel HandWritten(const std::string& entry, const Dim& items, std::vector<Dim> arguments) {
  return {{"handwritten"}, {.entry = entry, .blocks = items, .arguments = std::move(arguments)}};
}

/// Of the NVRTC that built them: 13000 for 13.0.
int PrebuiltVersion();

struct KernelOperand {
  Dim address;
  DType dtype;
  Shape strides;
};

/// `operands` are the node's, and then its result. There is a launch for each list and level.
/// An `arch` of 0 is the CPU.
std::vector<Kernel> LaunchRoiAlign(const Node& node, const std::vector<KernelOperand>& operands,
                                   int arch);

/// The same for a pointwise op, whose operands' strides run along the result's axes.
Kernel LaunchPointwise(const Node& node, const std::vector<KernelOperand>& operands, int arch);

}  // namespace detfuse
