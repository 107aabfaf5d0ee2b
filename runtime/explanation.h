// A plan in words.
#pragma once

#include "runtime/bind.h"

namespace detfuse {

/// Each as text, without the size limits, which would drown out the rest.
std::vector<std::string> ConditionsWorthShowing(const std::vector<Condition>& conditions);

/// The variants after the first, or "".
std::string FallbacksOf(const Step& step);

/// The width of a step's own loads.
int LanesOf(const Step& step);

/// The plan's refusals, and then the guards that `choices` broke.
std::vector<Reason> ReasonsOf(const Plan& plan, const std::vector<Choice>& choices);

/// The kernels with their guards, the refusals and the requirements. `choices` are a call's, or
/// none.
std::string Explain(const Plan& plan, const std::vector<Choice>& choices = {});

}  // namespace detfuse
