// The test corpus: every kernel family, at the sizes where tiles, vectors and windows end.
#pragma once

#include "tests/unit/harness.h"

namespace detfuse {

/// The kernels that a case must launch, in order, but for those that only arrange data for them.
struct Kernels {
  Kernels(const char* everywhere) : Kernels(everywhere, everywhere) {}
  Kernels(std::string gpu, std::string cpu, std::map<std::string, std::string> by_isa = {})
      : gpu(std::move(gpu)), cpu(std::move(cpu)), by_isa(std::move(by_isa)) {}

  std::string gpu, cpu;
  std::map<std::string, std::string> by_isa;  // Where an instruction set's differ from `cpu`.
};

struct CorpusCase {
  std::string name;
  Kernels kernels;
  std::string text;
  CompileOptions options = {};
  Bindings sizes = {};
};

inline void PrintTo(const CorpusCase& entry, std::ostream* out) { *out << entry.text; }

std::vector<CorpusCase> AllCases();

}  // namespace detfuse
