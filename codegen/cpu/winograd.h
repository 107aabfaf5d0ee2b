// Winograd's minimal filtering on the CPU: whether it pays for a conv, and its tiles' transforms.
#pragma once

#include <array>

#include "codegen/cpu/backend.h"
#include "codegen/cpu/function.h"

namespace detfuse {

/// Along one axis, `outputs` results of `taps` taps take only one product for each of `pixels()`.
/// With a stride, the pixels and the taps that leave one remainder are a phase, which is a conv of
/// its own with no stride (Huang et al., "DWM: A Decomposable Winograd Method", 2020). The phases
/// are multiplied at the same points and summed there. One with a tap less lacks the last point.
struct WinogradAxis {
  int outputs, taps, stride = 1;
  int pixels() const { return (outputs - 1) * stride + taps; }
  int points() const { return outputs + (taps - 1) / stride; }
};
/// Height, then width.
using WinogradTile = std::array<WinogradAxis, 2>;

/// The fastest tile, if it beats a direct conv and keeps the accuracy of fp32.
std::optional<WinogradTile> ChooseWinograd(const Node& conv, const Cpu& cpu);

/// Whether its maps are known to be so large that even large weights take no more memory.
bool HasManyTiles(const Node& conv, const WinogradTile& tile);

/// Whether the plan holds the transformed weights beside the plain ones. A large filter without
/// many tiles is instead transformed as it is used, once for up to `kTilesPerTransform` tiles.
bool StoresTransformed(const Node& conv, const WinogradTile& tile);
inline constexpr int kTilesPerTransform = 96;

/// The transforms mix the weights, so these must be finite, and far from overflow. They also blur
/// the exact sums and the exact zeros for which a filter may have been made by hand.
Decision CheckWinogradFilter(const Node& conv);

namespace cpu {

/// The pixels of one phase become as many factors.
Values TransformInput(const WinogradAxis& axis, const Values& inputs);
/// The taps of one phase become the weights for those factors.
Values TransformFilter(const WinogradAxis& axis, const Values& taps);
/// Likewise on the host: the weight for a pixel's factor is the sum of the taps times these.
std::vector<double> WeighTaps(const WinogradAxis& axis, int pixel);
/// `points()` products become `outputs` results.
Values TransformOutput(const WinogradAxis& axis, const Values& products);

}  // namespace cpu
}  // namespace detfuse
