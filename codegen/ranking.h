// The candidates for a group, or for some of its stages, in the order of preference.
#pragma once

#include "codegen/variants.h"

namespace detfuse {

/// The sizes that the cost model assumes for a graph's symbols. Those not given are guessed from
/// the ports alone, so that no input changes what is compiled. A count is taken to be its bound.
Bindings TypicalSizes(const Graph& graph, Bindings sizes = {});

struct Ranking {
  /// The tuned choice for `shape` goes first, if it is still a candidate, and then the cheapest.
  Ranking(Stages stages, Lowering& lowering, bool guarded);

  /// If not, the only candidate stands for the family's own kernel.
  bool has_choice() const { return !shape.empty(); }
  /// The first `count` unproven ones, and then as many proven ones. 0 stands for all.
  std::vector<const Candidate*> Shortlist(int count) const;

  std::unique_ptr<VariantBuilder> builder;
  std::string shape;  // Names the work in a tuning file.
  std::vector<Refusal> refusals;
  std::vector<Candidate> candidates;
  std::optional<double> measured;  // The first one's time.
};

/// The candidates that compute several stages in one kernel, or why there are none.
StatusOr<Ranking> RankChain(Stages stages, Lowering& lowering);

/// For `Target::chain_pays`. For the tuner, a stage pays if one kernel can compute it with any
/// number of those before it.
bool ChainPays(const CandidateOptions& options, const Bindings& typical, Stages stages,
               Storage& storage, PassContext& context);

}  // namespace detfuse
