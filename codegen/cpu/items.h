// How a kernel's elements are divided into work items.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

/// About how many operations on vectors make a work item, which then takes far longer to do than
/// to fetch.
inline constexpr int64_t kItemWork = 2048;

/// The axes of `shape` that have more than one index, from the last to the first but with `first`
/// before all, and without `skipped`.
std::vector<int> WideAxes(const Shape& shape, int first, int skipped);

/// The work item's chunk of each of `axes`. Together they have at most `room` indices, or `least`
/// along the first. An axis is divided only if the later ones have one index in each chunk.
std::vector<Chunk> TakeChunks(Code& code, const Shape& shape, const std::vector<int>& axes,
                              int64_t room, int64_t least = 1);

/// Visits `at`, moved to each index of the chunks. The first changes fastest.
void ForEachIndex(Code& code, const Values& at, std::span<const Chunk> chunks,
                  const std::function<void(const Values&)>& visit);

}  // namespace detfuse::cpu
