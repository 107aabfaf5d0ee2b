// `explain --html`.
#pragma once

#include "compiler/compile.h"
#include "runtime/bind.h"
#include "tools/debug/history.h"

namespace detfuse {

/// One page with no script and no other file. `choices` are a call's, or none.
std::string Page(const std::string& model, const std::string& target, const Compiled& compiled,
                 const History& history, const std::vector<Choice>& choices);

}  // namespace detfuse
