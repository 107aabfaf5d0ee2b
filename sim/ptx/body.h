// Turns the text of one kernel into a `Kernel`. Every call is inlined.
#pragma once

#include "sim/machine/kernel.h"
#include "sim/ptx/lexer.h"

namespace sim {

struct FunctionText {
  std::string_view name;
  std::vector<Declaration> results, parameters;
  std::optional<Cursor> body;  // At its opening brace; absent for a prototype.
};

/// What a module declares outside its kernels.
struct ModuleScope {
  int arch = 0;
  std::map<std::string_view, uint64_t> addresses;  // Of global and constant variables.
  std::map<std::string_view, Declaration> shared;
  std::map<std::string_view, FunctionText> functions;
};

void DecodeBody(const ModuleScope& module, const FunctionText& entry, Kernel& kernel);

}  // namespace sim
