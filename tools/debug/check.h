// Holds a run's results to the interpreter's, and says where and why they part.
#pragma once

#include "compiler/compare.h"
#include "tools/job.h"

namespace detfuse {

/// The worst element of each output. `slack` is that of `RoundingSlack`, or empty.
StatusOr<std::vector<Difference>> CompareOutputs(const Results& got, const Results& expected,
                                                 const std::vector<Tensor>& slack = {});

/// The first output that is then past the tolerance, in words, or "".
StatusOr<std::string> DescribeWrong(const Graph& model, const Results& got, const Results& expected,
                                    double tolerance, const std::vector<Tensor>& slack = {});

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

/// For each element of each output, a few times the most that it moves when the interpreter's
/// values are jittered: by twice `unit` of themselves or more, as the working precision has it, and
/// computed ones by `of_largest` too. It is infinite for an element that comes and goes as a NaN or
/// an infinity. Boxes are exact, so they are not jittered, and each selection chooses as it did.
StatusOr<std::vector<Tensor>> Slack(const Job& job, const Results& expected, int runs, float unit,
                                    float of_largest);

/// How far rounding could move each. Sums in another order and fast functions err by a share of the
/// largest value.
inline StatusOr<std::vector<Tensor>> RoundingSlack(const Job& job, const Results& expected,
                                                   int runs) {
  return Slack(job, expected, runs, 0, 0x1p-19f);
}

}  // namespace detfuse
