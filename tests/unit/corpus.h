// The test corpus: every kernel family, at the sizes where tiles, vectors and windows end.
#pragma once

#include "tests/unit/harness.h"

namespace detfuse {

struct CorpusCase {
  std::string name;
  std::string kind;  // A kernel that must run.
  std::string text;
  CompileOptions options = {};
  Bindings sizes = {};
  std::string cpu_kind = {};  // A kernel that must run on the CPU, if that is the case's point.
};

inline void PrintTo(const CorpusCase& entry, std::ostream* out) { *out << entry.text; }

std::vector<CorpusCase> AllCases();

}  // namespace detfuse
