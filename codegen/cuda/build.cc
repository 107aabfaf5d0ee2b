#include "codegen/cuda/build.h"

#include "runtime/parallel.h"

namespace detfuse {

StatusOr<BuildReport> BuildModules(Plan& plan, const Nvrtc& nvrtc, const KernelCache& cache,
                                   int threads) {
  const std::string prefix = Cat(nvrtc.version(), " ", Join(nvrtc.Options(plan.arch), " "), "\n");
  BuildReport report;
  std::vector<Module*> missing;
  for (Module& module : plan.modules) {
    if (!module.cubin.empty()) continue;
    if (cache.Load(prefix + module.source, module)) {
      ++report.cached;
    } else {
      missing.push_back(&module);
    }
  }
  // The longest go first, so that the last to finish is a short one.
  std::ranges::stable_sort(missing, std::greater(),
                           [](const Module* module) { return module->source.size(); });
  std::vector<Status> statuses(missing.size());
  ParallelFor(missing.size(), threads,
              [&](int64_t i) { statuses[i] = nvrtc.Compile(*missing[i], plan.arch); });
  for (size_t i = 0; i < missing.size(); ++i) {
    RETURN_IF_ERROR(statuses[i]);
    report.cache.Update(cache.Store(prefix + missing[i]->source, *missing[i]));
  }
  report.compiled = missing.size();
  if (report.compiled > 0) cache.Trim();
  return report;
}

}  // namespace detfuse
