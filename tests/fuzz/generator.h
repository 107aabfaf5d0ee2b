// Seeded random models and calls, rich in awkward cases.
#pragma once

#include "tools/debug/case.h"

namespace detfuse {

/// How to fill an input.
struct Filling {
  enum Kind { kValues, kBoxes, kRotatedBoxes, kImages } kind = kValues;
  float scale = 1;
};

struct RandomModel {
  uint64_t seed = 0;
  Graph graph;
  Bindings sizes;  // With which it is known to run.
  std::map<std::string, Filling> fillings;
  bool nans = false, infinities = false;  // Whether its values may hold those.
};

/// A valid model over any of the ops, whose finite values mostly stay near 1.
RandomModel MakeModel(uint64_t seed);

/// Whether the requirements hold at these sizes, whatever the graph's counts turn out to be.
bool AlwaysHold(const std::vector<Condition>& requirements, const Graph& graph,
                const Bindings& sizes);
/// The most that each extent can be.
Ints MostOf(const Shape& shape, const Graph& graph, const Bindings& sizes);

/// The model on a device with flags that follow from its seed. The first is a call in the ports'
/// layouts, and the others have odd strides, other sizes, no elements, or no fusion. `folder` gets
/// the kernel cache, and a tuning file that picks unusual candidates.
std::vector<Case> MakeCases(const RandomModel& model, const std::string& device,
                            const Path& folder);

/// `fallback`, or `$DETFUSE_FUZZ_SEEDS` for a longer search.
int SeedCount(int fallback);

}  // namespace detfuse
