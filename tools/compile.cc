#include "absl/strings/str_format.h"
#include "api/model.h"
#include "codegen/cuda/nvrtc.h"
#include "tools/job.h"

namespace detfuse {
namespace {

// " (name)" for each module that belongs to a candidate.
std::vector<std::string> CandidatesOf(const Plan& plan) {
  std::vector<std::string> names(plan.modules.size());
  for (const Step& step : plan.steps) {
    for (const Variant& variant : step.variants) {
      for (const Launch& launch : variant.launches) {
        if (!variant.candidate.empty()) names[launch.module] = Cat(" (", variant.candidate, ")");
      }
    }
  }
  return names;
}

}  // namespace

Status CompileCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const Graph model, Load(flags));
  ASSIGN_OR_RETURN(std::vector<CompileOptions> targets, ChooseTargets(flags));
  Files files;
  std::string summary;
  for (CompileOptions& target : targets) {
    target.assembly = true;
    const bool cpu = target.cpu.has_value();
    ASSIGN_OR_RETURN(const Compiled compiled, CompileFor(model.Clone(), target));
    const std::vector<std::string> candidates = CandidatesOf(compiled.plan);
    for (const Module& module : compiled.plan.modules) {
      if (module.source.empty()) continue;
      const std::string stem = Cat(module.name, ".", TargetName(target));
      files.insert(files.end(), {{flags.output / (stem + (cpu ? ".ll" : ".cu")), module.source},
                                 {flags.output / (stem + (cpu ? ".s" : ".ptx")), module.assembly},
                                 {flags.output / (stem + (cpu ? ".o" : ".cubin")), module.binary}});
      const Resources used = ReadResources(module.log);
      summary +=
          cpu ? Cat(stem, ": ", module.binary.size(), " bytes\n")
          : module.log.empty()
              ? Cat(stem, ": prebuilt\n")
              : Cat(stem, ": ", used.registers, " registers, ", used.spill_bytes, " bytes spilled",
                    candidates[&module - compiled.plan.modules.data()], "\n");
      if (module.log.find("(C75") != std::string::npos) Note("warning: ", stem, ": ", module.log);
    }
    summary +=
        absl::StrFormat("%s: %d compiled and %d from the cache in %.0f ms\n", TargetName(target),
                        compiled.build.compiled, compiled.build.cached, compiled.milliseconds);
  }
  RETURN_IF_ERROR(WriteFiles(files));
  std::cout << summary;
  return {};
}

}  // namespace detfuse
