#include "api/dump.h"

#include "absl/strings/str_format.h"
#include "ir/text.h"

namespace detfuse {

void Dump::AddGraph(const std::string& stage, const Graph& graph) {
  if (folder_.empty()) return;
  files_.emplace_back(folder_ / absl::StrFormat("%02d-%s.dfir", files_.size(), stage),
                      Print(graph, weights_));
}

void Dump::AddSources(const Plan& plan) {
  if (folder_.empty()) return;
  for (const Module& module : plan.modules) {
    if (module.source.empty()) continue;
    const bool cpu = plan.arch == 0;
    files_.emplace_back(folder_ / (module.name + (cpu ? ".ll" : ".cu")), module.source);
    if (cpu && !module.assembly.empty())
      files_.emplace_back(folder_ / (module.name + ".s"), module.assembly);
  }
}

Status Dump::Write() {
  if (!weights_.tensors().empty()) {
    ASSIGN_OR_RETURN(std::string bytes, EncodeSafetensors(weights_.tensors()));
    files_.emplace_back(folder_ / weights_.path(), std::move(bytes));
  }
  return WriteFiles(files_);
}

}  // namespace detfuse
