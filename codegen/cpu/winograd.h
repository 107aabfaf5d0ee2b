// Whether Winograd's minimal filtering pays for a conv on the CPU, and with which tiles.
#pragma once

#include <array>

#include "codegen/cpu/cpu.h"
#include "ops/ops.h"

namespace detfuse {

/// Along one axis, `outputs` results of `taps` taps take only `points()` products.
struct WinogradAxis {
  int outputs, taps;
  int points() const { return outputs + taps - 1; }
};
/// Height, then width.
using WinogradTile = std::array<WinogradAxis, 2>;

/// The fastest tile, if it beats a direct conv and keeps the accuracy of fp32.
std::optional<WinogradTile> ChooseWinograd(const Node& conv, const Cpu& cpu);

/// The transforms mix the weights, so these must be finite, and far from overflow. They also blur
/// the exact sums and the exact zeros for which a filter may have been made by hand.
Decision CheckWinogradFilter(const Node& conv);

}  // namespace detfuse
