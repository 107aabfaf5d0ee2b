// Holds a run's results to the interpreter's, and says where and why they part.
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
StatusOr<std::string> FindWrongKernel(Job job);

/// Lines to follow `DescribeWrong`: that kernel, and the likely cause or the next step.
std::string Diagnose(const Job& job, const Results& got, const Results& expected);

struct PrecisionReport {
  std::string text;         // Whole lines, or "".
  bool left_range = false;  // Whether a value left the range of f16, and the flags mend that.
};

/// Names the first value that overflows or underflows, and gives `--keep-fp32` flags with which the
/// device's result is within the tolerance of `expected`.
StatusOr<PrecisionReport> CheckPrecision(Job job, const Results& expected);

/// For each element of each output, how far rounding could move it: a few times the most that it
/// moves when the interpreter's values are jittered at the working precision. It is infinite for an
/// element that comes and goes as a NaN or an infinity. Boxes are exact, so they are not jittered.
StatusOr<std::vector<Tensor>> RoundingSlack(const Graph& model, const std::vector<Tensor>& inputs,
                                            const Results& expected, const CompileOptions& options,
                                            int runs = 24);

/// The same, when each value is jittered by the tolerance as a share of itself alone. An element
/// then moves in proportion to the values that it is computed from, whatever lies elsewhere.
StatusOr<std::vector<Tensor>> WindowSlack(const Graph& model, const std::vector<Tensor>& inputs,
                                          const Results& expected, const CompileOptions& options,
                                          int runs);

}  // namespace detfuse
