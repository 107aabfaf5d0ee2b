// Winograd's minimal filtering on the CPU: whether it pays for a conv, and its tiles' transforms.
#pragma once

#include <array>

#include "codegen/cpu/backend.h"
#include "codegen/cpu/function.h"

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

namespace cpu {

/// `points()` neighbours along an axis of the map become as many factors.
Values TransformInput(const WinogradAxis& axis, const Values& inputs);
/// `points()` products become `outputs` results.
Values TransformOutput(const WinogradAxis& axis, const Values& products);

/// Writes panels of `width` filters, each ordered by point and then by channel. `plain` gets the
/// weights as they are, likewise but by tap.
void TransformFilter(const Tensor& filter, const WinogradTile& tile, int64_t width, float* to,
                     float* plain, int threads);

}  // namespace cpu
}  // namespace detfuse
