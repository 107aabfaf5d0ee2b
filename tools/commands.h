// The verbs of the `detfuse` command, and the flags that they read.
#pragma once

#include <optional>

#include "compiler/device.h"
#include "frontend/onnx/import.h"
#include "tools/placement.h"

namespace detfuse {

struct Flags {
  Path model;
  std::string device = "auto";
  std::vector<Arch> archs;
  std::string isa = "avx512";
  CompileOptions options;
  LoadOptions load;
  std::map<std::string, Path> inputs;
  Path output;
  std::string embed;  // A C identifier.
  std::vector<std::string> passes;
  bool check = false;
  bool json = false;
  bool tune = false;
  Path tuning;  // Empty for the one in the cache folder.
  Path candidate_log;
  bool separate_buffers = false;
  Placements strides;
  bool profile = false;
  std::optional<Path> html, dot;  // Empty for standard output.
  bool by_window = false;         // Also holds each element to its `WindowSlack`.
  std::string test;               // A shell command.
  int timeout = 600;              // Seconds for one trial.
};

Status RunCommand(const Flags& flags);
Status ExplainCommand(const Flags& flags);
Status BenchCommand(const Flags& flags);
Status OptCommand(const Flags& flags);
Status CompileCommand(const Flags& flags);
Status BisectCommand(const Flags& flags);
Status ReduceCommand(const Flags& flags);
Status OpsCommand(const Flags& flags);
Status DoctorCommand(const Flags& flags);

}  // namespace detfuse
