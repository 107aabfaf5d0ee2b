// A model, one call of it and the flags: all that decides a result.
#pragma once

#include "tools/job.h"

namespace detfuse {

struct Case {
  Flags flags;
  Graph model;
  /// Row-major; `flags.strides` has their layouts. None if only the model matters.
  std::optional<NamedTensors> inputs;

  /// The most runs of the interpreter that may go to excuse a result as rounding. With 0, none is.
  int rounding_runs = 24;
  /// If it is set, each element of a result that is within the tolerance is also held to this.
  StatusOr<std::vector<Tensor>> (*window_slack)(const Job&, const Results& expected,
                                                int runs) = nullptr;

  Case Clone() const { return {flags, model.Clone(), inputs, rounding_runs, window_slack}; }
  StatusOr<std::vector<Tensor>> OrderedInputs() const;
  /// Opens the device, which must be one that runs plans.
  StatusOr<Job> Prepare() const;
};

/// The flags' model and inputs, of which the missing ones are random. Under `--test`, inputs whose
/// sizes nothing tells are left out.
StatusOr<Case> LoadCase(const Flags& flags);

/// The `run --check` command for a case that was saved at `path`.
std::string RunCommandFor(const Case& subject, const Path& path);

Path InputPath(const Path& model, const std::string& name);

/// Writes the text to `path` and, beside it, `STEM.INPUT.npy` and any large weights.
Status SaveCase(const Case& subject, const Path& path);

}  // namespace detfuse
