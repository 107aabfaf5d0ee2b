// The transforms of Winograd's minimal filtering, as Toom and Cook's method gives them: a tile and
// a filter are each evaluated at a few points, multiplied there, and interpolated.
#pragma once

#include "codegen/cpu/function.h"
#include "codegen/cpu/winograd.h"

namespace detfuse::cpu {

/// `points()` neighbours along an axis of the map become as many factors.
Values TransformInput(const WinogradAxis& axis, const Values& inputs);
/// `points()` products become `outputs` results.
Values TransformOutput(const WinogradAxis& axis, const Values& products);

/// Writes panels of `width` filters, each ordered by point and then by channel. `plain` gets the
/// weights as they are, likewise but by tap.
void TransformFilter(const Tensor& filter, const WinogradTile& tile, int64_t width, float* to,
                     float* plain, int threads);

}  // namespace detfuse::cpu
