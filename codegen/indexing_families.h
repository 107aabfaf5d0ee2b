// The families of `scatter`, `cumsum` and `grid_sample`, which both back ends schedule alike.
#pragma once

#include "codegen/families.h"
#include "ops/indexing.h"

namespace detfuse {

struct IndexEmitters {
  decltype(Family::emit) scatter, cumsum, grid_sample;
};

void AddIndexFamilies(std::vector<Family>& table, const IndexEmitters& emitters);

/// A scatter's indices, in the shape of its updates.
std::vector<Access> ScatterIndices(const Schedule& schedule);

/// Whether updates that are neighbours along `axis` stay so, and fill that axis.
bool ScattersRows(const Schedule& schedule, int axis);

}  // namespace detfuse
