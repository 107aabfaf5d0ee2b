// Seeded random graphs for property tests.
#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace detfuse {

struct RandomGraph {
  Graph graph;
  Bindings sizes;  // Values for its symbols.
};

/// An fp32 graph of about `steps` ops of every kind, whose values stay near 1.
RandomGraph MakeRandomGraph(uint64_t seed, int steps);

/// `fallback`, or `$DETFUSE_FUZZ_SEEDS` for a longer search.
int SeedCount(int fallback);

}  // namespace detfuse
