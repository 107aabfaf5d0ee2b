// `explain --html`.
#pragma once

#include "compiler/compile.h"
#include "frontend/onnx/partition.h"
#include "runtime/bind.h"
#include "tools/debug/history.h"

namespace detfuse {

/// One page with no script and no other file. `choices` are a call's, or none, and `sizes` are for
/// the summary.
std::string Page(const std::string& model, const Compiled& compiled, const History& history,
                 const std::vector<Choice>& choices, const Bindings& sizes);

/// The same for a model that was refused with this message.
std::string PageOfParts(const std::string& model, const std::string& refusal,
                        const OnnxPartition& partition);

}  // namespace detfuse
