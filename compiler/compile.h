// The pipeline from a graph to a plan.
#pragma once

#include "codegen/build.h"
#include "codegen/steps.h"
#include "passes/runner.h"

namespace detfuse {

/// What a dump's script needs that the options do not tell.
struct Replay {
  Path command = "detfuse";
  std::string device;
  NamedTensors inputs;
  std::vector<std::string> call_flags;  // For the verbs that take inputs.
  bool check = false;
};

struct CompileOptions : PassOptions, CandidateOptions {
  int threads = 0;         // One a core.
  int driver_version = 0;  // Of the driver that will load the plan, if it is known.
  bool source_only = false;
  bool assembly = false;                  // Whether the CPU's modules keep theirs.
  Path cache_dir = DefaultCacheFolder();  // Empty for no cache.
  Path dump_dir;
  bool dumps = true;  // False for a trial, which not even the environment has dumped.
  Replay replay;
  PassObserver observe;  // Also sees the "input".
  Cancelled cancelled = [] { return false; };
};

struct Compiled {
  Plan plan;
  PassReport passes;
  BuildReport build;
  std::vector<std::string> remarks;  // On the toolchain and the cache, for the user.
  double milliseconds = 0;
};

/// This one frees the model's weights as the plan takes them.
StatusOr<Compiled> Compile(Graph&& model, CompileOptions options);
inline StatusOr<Compiled> Compile(const Graph& model, CompileOptions options) {
  return Compile(model.Clone(), std::move(options));
}

/// Runs passes on `graph`, with dumps. No names means the whole pipeline.
Status Optimize(Graph& graph, const std::vector<std::string>& passes,
                const CompileOptions& options);

}  // namespace detfuse
