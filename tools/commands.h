// The verbs of the `detfuse` command, and the flags that they read.
#pragma once

#include <iostream>

#include "compiler/device.h"
#include "frontend/options.h"
#include "tools/placement.h"

namespace detfuse {

/// A remark on standard error.
template <class... Parts>
void Note(const Parts&... parts) {
  std::cerr << Cat("detfuse: ", parts..., "\n");
}

struct Flags : Request {
  Flags() : Request{.remark = Note<std::string>, .from_command = true} {}

  Path model;
  LoadOptions load;
  std::map<std::string, Path> inputs;
  Path output;
  std::string embed;  // A C identifier.
  std::vector<std::string> passes;
  bool check = false;
  bool json = false;
  Path candidate_log;
  bool separate_buffers = false;
  Placements strides;
  bool profile = false;
  std::optional<Path> html, dot;  // Empty for standard output.
  std::string test;               // A shell command.
  int timeout = 600;              // Seconds for one attempt.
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
