// Tells whether a run is wrong because values were narrowed, and which nodes to keep in fp32.
#pragma once

#include "tools/job.h"

namespace detfuse {

struct PrecisionReport {
  std::string text;         // Whole lines, or "".
  bool left_range = false;  // Whether a value left the range of f16, and the flags mend that.
};

/// Names the first value that overflows or underflows, and gives `--keep-fp32` flags with which the
/// device's result is within the tolerance of `expected`.
StatusOr<PrecisionReport> CheckPrecision(const Flags& flags, const Device& device,
                                         CompileOptions options, const Graph& model,
                                         const std::vector<Tensor>& inputs,
                                         const Results& expected);

}  // namespace detfuse
