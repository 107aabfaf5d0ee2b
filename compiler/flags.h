// Options as the words of the `detfuse` command.
#pragma once

#include "compiler/compile.h"

namespace detfuse {

/// `sm_80`, or the CPU's instruction set.
std::string ArchName(const CompileOptions& options);

/// The flags that ask the same of `graph`, the device aside. An exclusion is printed as the labels
/// that it matches, since a text keeps no other name of the model's.
std::vector<std::string> FlagsOf(const Graph& graph, const PassOptions& options);

/// The words as a shell must be given them.
std::string ShellCommand(const std::vector<std::string>& words);

}  // namespace detfuse
