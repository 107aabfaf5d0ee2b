// The kernels that are compiled when detfuse is built, so that they need no NVRTC to run.
#pragma once

#include <bit>

#include "passes/analysis/target.h"

namespace detfuse {

/// A launch of one of the CPU's hand-written kernels, which are part of detfuse itself.
inline Kernel HandWritten(const std::string& entry, const Dim& items, std::vector<Dim> arguments) {
  return {{"handwritten"}, {.entry = entry, .blocks = items, .arguments = std::move(arguments)}};
}

/// Adds a view to a hand-written kernel's arguments: its address, its type and its strides.
void AppendView(Shape& arguments, const View& view);
inline uint32_t BitsOf(float number) { return std::bit_cast<uint32_t>(number); }

/// Of the NVRTC that built them: 13000 for 13.0.
int PrebuiltVersion();

/// A launch for each list and level. An `arch` of 0 is the CPU.
std::vector<Kernel> LaunchRoiAlign(const Schedule& schedule, int arch);

/// One pointwise op on a GPU.
Kernel LaunchPointwise(const Node& node, const ViewOf& view_of, int arch);

}  // namespace detfuse
