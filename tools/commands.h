// The verbs of the `detfuse` command, and the flags that they read.
#pragma once

#include <optional>

#include "api/target.h"
#include "frontend/onnx.h"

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
  bool separate_buffers = false;
};

Status RunCommand(const Flags& flags);
Status ExplainCommand(const Flags& flags);
Status BenchCommand(const Flags& flags);
Status OptCommand(const Flags& flags);
Status CompileCommand(const Flags& flags);
Status OpsCommand(const Flags& flags);
Status DoctorCommand(const Flags& flags);

}  // namespace detfuse
