#include "ir/text.h"
#include "tools/job.h"

namespace detfuse {

Status OptCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(Graph graph, Load(flags));
  if (!flags.output.empty()) RETURN_IF_ERROR(CheckWritable({flags.output}));
  // The passes need no device, so none is opened.
  Arch arch = flags.archs.empty() ? Arch{flags.options.arch} : flags.archs[0];
  if (arch.cpu && flags.device != DeviceKind::kAuto) arch = {flags.options.arch};
  if (flags.device == DeviceKind::kCpu) arch.cpu = flags.isa ? flags.isa : &HostCpu();
  const Device device{arch.cpu ? DeviceKind::kCpu : DeviceKind::kCuda, arch};
  ASSIGN_OR_RETURN(const CompileOptions options, OptionsFor(flags, device));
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
