// Holds a run's results to the interpreter's, and says where they part.
#pragma once

#include "compiler/compare.h"
#include "tools/job.h"

namespace detfuse {

/// The worst element of each output. `slack` is that of `RoundingSlack`, or empty.
StatusOr<std::vector<Difference>> CompareOutputs(const Graph& model, const Results& got,
                                                 const Results& expected,
                                                 const std::vector<Tensor>& slack = {});

/// The first output that is past the tolerance, in words, or "".
std::string DescribeWrong(const Graph& model, const std::vector<Difference>& worst,
                          double tolerance);

/// Runs again one step at a time, and describes the first whose result leaves the reference.
StatusOr<std::string> FindWrongKernel(const Flags& flags, const Device& device,
                                      CompileOptions options, const Graph& model,
                                      const std::vector<Tensor>& inputs);

/// Lines to follow `DescribeWrong`: that kernel, and the likely cause or the next step.
std::string Diagnose(const Flags& flags, const Device& device, const CompileOptions& options,
                     const Graph& model, const std::vector<Tensor>& inputs, const Results& got,
                     const Results& expected);

}  // namespace detfuse
