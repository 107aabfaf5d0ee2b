// The candidates for a group, or for some of its stages, in the order of preference.
#pragma once

#include "codegen/tuning.h"
#include "codegen/variants.h"

namespace detfuse {

struct CandidateOptions {
  TunedChoices tuned = {};
  std::string tuned_on = {};  // The GPU that they are for, if one is known.
  /// Gives each step all the candidates that are worth timing. Each stage of a chain then has
  /// a step of its own, and also one with the next.
  bool all_candidates = false;
  int shortlist = 4;  // How many that is, of the proven and of the unproven. 0 for all.
};

/// The sizes that the cost model assumes for a graph's symbols. They are guessed from the ports
/// alone, so that no input changes what is compiled.
Bindings TypicalSizes(const std::vector<Port>& inputs);

struct Ranking {
  /// The tuned choice for `shape` goes first, if it is still a candidate, and then the cheapest.
  Ranking(Stages stages, Lowering& lowering, bool guarded, const CandidateOptions& options);

  /// The first that needs no check, or null if there is no choice.
  const Candidate* BestProven() const;
  /// The first `count` unproven ones, and then as many proven ones. 0 stands for all.
  std::vector<const Candidate*> Shortlist(int count) const;

  std::unique_ptr<VariantBuilder> builder;
  std::string shape;  // Names the work in a tuning file.
  std::vector<Refusal> refusals;
  std::vector<Candidate> candidates;
  std::optional<double> measured;  // The first one's time.
};

/// The candidates that compute several stages in one kernel, or why there are none.
StatusOr<Ranking> RankChain(Stages stages, Lowering& lowering, const CandidateOptions& options);

/// For `Target::chain_pays`. For the tuner, any two stages pay if one kernel can compute them.
bool ChainPays(const CandidateOptions& options, const Bindings& typical, Stages stages,
               Storage& storage, PassContext& context);

}  // namespace detfuse
