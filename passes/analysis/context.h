// What the passes of one compilation share.
#pragma once

#include <algorithm>

#include "passes/analysis/target.h"

namespace detfuse {

struct PassContext {
  PassOptions options;
  Target target;
  Choices choices;
  std::vector<Refusal> refusals = {};
  bool quantises = false;                          // Whether the model has a quantiser.
  std::set<std::shared_ptr<Stage>> resolved = {};  // Those that are known to suit their family.

  Precision precision() const { return target.narrows ? options.precision : Precision::kFp32; }
  DType working_type() const { return WorkingType(precision()); }

  /// A pass asks before each rewrite that it could do without. `rule` is one of `kPassRules`, and
  /// the last of `touched` names the rewrite.
  bool MayRewrite(std::string_view rule, const Nodes& touched) const {
    const auto excluded = [&](const Node* node) { return choices.Excludes(*node); };
    return std::ranges::none_of(touched, excluded) && choices.Allows(rule, *touched.back());
  }
};

}  // namespace detfuse
