// What the passes of one compilation share.
#pragma once

#include <algorithm>

#include "passes/analysis/choices.h"
#include "passes/analysis/decision.h"

namespace detfuse {

struct PassContext {
  PassOptions options;
  Choices choices;
  std::vector<Refusal> refusals = {};
  bool quantises = false;  // Whether the model has a quantiser.

  /// A pass asks before each rewrite that it could do without. `rule` is one of `kRules`, and the
  /// last of `touched` names the rewrite.
  bool MayRewrite(std::string_view rule, const Nodes& touched) const {
    const auto excluded = [&](const Node* node) { return choices.Excludes(*node); };
    return std::ranges::none_of(touched, excluded) && choices.Allows(rule, *touched.back());
  }
};

}  // namespace detfuse
