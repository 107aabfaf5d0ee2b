// The candidates for a group, or for two that are chained, in the order of preference.
#pragma once

#include "codegen/tuning.h"
#include "codegen/variants.h"

namespace detfuse {

/// The sizes that the cost model assumes for a graph's symbols. They are guessed from the ports
/// alone, so that no input changes what is compiled.
Bindings TypicalSizes(const std::vector<Port>& inputs);

/// Names the work of a conv's group in a tuning file.
std::string ShapeKey(const Nodes& group);

struct Offer {
  /// The tuned choice for `shape` goes first, if it is still a candidate, and then the cheapest.
  Offer(std::unique_ptr<VariantBuilder> from, std::string key, const Bindings& typical,
        const TunedChoices& tuned);

  /// The first that needs no check, or null if there is no choice.
  const Candidate* BestProven() const;
  /// The first `count` unproven ones, and then as many proven ones. 0 stands for all.
  std::vector<const Candidate*> Shortlist(int count) const;

  std::unique_ptr<VariantBuilder> builder;
  std::string shape;
  std::vector<Refusal> refusals;
  std::vector<Candidate> candidates;
  std::optional<double> measured;  // The first one's time.
};

}  // namespace detfuse
