#include "absl/strings/str_format.h"
#include "api/model.h"
#include "tools/job.h"

namespace detfuse {

Status CompileCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const Graph model, Load(flags));
  ASSIGN_OR_RETURN(const std::vector<int> archs, ChooseArchs(flags));
  Files files;
  std::string summary;
  for (const int arch : archs) {
    ASSIGN_OR_RETURN(const Compiled compiled, CompileFor(model, flags.options, arch));
    for (const Module& module : compiled.plan.modules) {
      const std::string stem = Cat(module.name, ".sm_", arch);
      files.insert(files.end(), {{flags.output / (stem + ".cu"), module.source},
                                 {flags.output / (stem + ".ptx"), module.ptx},
                                 {flags.output / (stem + ".cubin"), module.cubin}});
      const Resources used = ReadResources(module.log);
      summary += module.log.empty() ? Cat(stem, ": prebuilt\n")
                                    : Cat(stem, ": ", used.registers, " registers, ",
                                          used.spill_bytes, " bytes spilled\n");
    }
    summary +=
        absl::StrFormat("sm_%d: %d compiled and %d from the cache in %.0f ms\n", arch,
                        compiled.build.compiled, compiled.build.cached, compiled.milliseconds);
  }
  RETURN_IF_ERROR(WriteFiles(files));
  std::cout << summary;
  return {};
}

}  // namespace detfuse
