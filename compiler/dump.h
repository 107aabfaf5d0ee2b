// What `--dump-dir` writes.
#pragma once

#include "compiler/compile.h"
#include "ir/weights.h"

namespace detfuse {

/// Collects the files of one compilation. Only their owner may read them.
class Dump {
 public:
  /// With no folder it takes a new one in `$DETFUSE_DUMP_DIR` or, without that, does nothing.
  explicit Dump(const CompileOptions& options);

  bool wanted() const { return !folder_.empty(); }

  void AddGraph(const std::string& pass, const Graph& graph);
  /// The script that does it all again, from the first graph. `passes` are those of `opt`, if any.
  void AddReplay(const Graph& graph, const CompileOptions& options,
                 const std::vector<std::string>& passes);
  void AddTimings(const PassReport& report);
  void AddPlan(const Plan& plan);

  /// Writes what has been added since the last call. The first replaces an earlier dump. A host did
  /// not ask for the environment's dump, so that one's failure is only a remark.
  Status Write();
  /// Writes the rest, and gives the compilation's `outcome` or its own failure.
  Status Finish(Status outcome, std::vector<std::string>& remarks);

 private:
  void Add(const std::string& name, StatusOr<std::string> contents);
  Status Commit(Files files);

  Path folder_;
  bool asked_for_;
  Files files_;                            // Named within the folder.
  std::map<std::string, size_t> written_;  // Each file's hash.
  Status status_;
  int graphs_ = 0;
  WeightFile weights_{"weights.safetensors"};
};

}  // namespace detfuse
