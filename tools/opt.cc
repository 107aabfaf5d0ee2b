#include "codegen/cpu/backend.h"
#include "compiler/model.h"
#include "ir/text.h"
#include "tools/job.h"

namespace detfuse {

Status OptCommand(const Flags& flags) {
  const Sources::Scope sources;
  ASSIGN_OR_RETURN(Graph graph, Load(flags));
  if (!flags.output.empty()) RETURN_IF_ERROR(CheckWritable({flags.output}));
  CompileOptions options = flags.options;
  if (!flags.archs.empty()) options.arch = flags.archs[0].number;
  if (flags.device == "cpu") options.cpu = cpu::HostCpu(flags.isa);
  if (flags.passes != std::vector<std::string>{"none"})
    RETURN_IF_ERROR(Optimize(graph, flags.passes, options));
  if (!flags.output.empty()) {
    ASSIGN_OR_RETURN(const Files files, SaveModel(graph, flags.output));
    return WriteFiles(files);
  }
  WeightFile weights("weights.safetensors");
  std::cout << Print(graph, weights);
  if (!weights.tensors().empty()) Note("the weights were not written; -o FILE.dfir saves them too");
  return {};
}

}  // namespace detfuse
