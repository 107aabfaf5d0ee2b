#include "codegen/build.h"

#include "base/parallel.h"

namespace detfuse {

StatusOr<BuildReport> BuildModules(Plan& plan, const Toolchain& toolchain, const KernelCache& cache,
                                   int threads, const Cancelled& cancelled) {
  const std::string prefix = toolchain.identity + "\n";
  BuildReport report;
  std::vector<Module*> missing;
  for (Module& module : plan.modules) {
    if (!module.binary.empty() || module.source.empty()) continue;
    if (cache.Load(prefix + module.source, module) &&
        !(toolchain.with_assembly && module.assembly.empty())) {
      ++report.cached;
    } else {
      missing.push_back(&module);
    }
  }
  // The longest go first, so that the last to finish is a short one.
  std::ranges::stable_sort(missing, std::greater(),
                           [](const Module* module) { return module->source.size(); });
  std::vector<Status> statuses(missing.size());
  ParallelFor(missing.size(), threads, [&](int64_t i) {
    if (!cancelled()) statuses[i] = toolchain.compile(*missing[i], cancelled);
    if (cancelled()) statuses[i] = CancelledError("the build was cancelled");
  });
  for (size_t i = 0; i < missing.size(); ++i) {
    if (!statuses[i].ok()) continue;
    report.cache.Update(cache.Store(prefix + missing[i]->source, *missing[i]));
    ++report.compiled;
  }
  if (report.compiled > 0) cache.Trim();
  for (const Status& status : statuses) RETURN_IF_ERROR(status);
  return report;
}

}  // namespace detfuse
