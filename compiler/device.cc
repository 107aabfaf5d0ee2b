#include "compiler/device.h"

#include "absl/strings/numbers.h"
#include "base/sources.h"

namespace detfuse {

StatusOr<Arch> ParseArch(const std::string& word) {
  const std::string plain =
      word.substr(0, word.size() - (word.ends_with('a') || word.ends_with('f')));
  int arch = 0;
  if (plain.starts_with("sm_") && absl::SimpleAtoi(plain.substr(3), &arch) && arch >= 60)
    return Arch{arch, word == "sm_90"};
  return Invalid(Quoted(word), " is not sm_60 or later");
}

Path TuningPath(const Path& named, const CompileOptions& options) {
  if (!named.empty() || !CacheFolder(options.cache_dir).Trusted()) return named;
  return options.cache_dir / "tuning.json";
}

StatusOr<CompileOptions> Targeting(CompileOptions options, Arch arch, const GpuInfo* gpu,
                                   const Path& tuning) {
  options.arch = arch.number;
  options.portable = arch.portable;
  std::optional<Sources::Scope>
      apart;  // The cache's own file says nothing of this model's privacy.
  if (tuning.empty()) apart.emplace();
  ASSIGN_OR_RETURN(const Tuning file, Tuning::Read(TuningPath(tuning, options)));
  options.tuned_on = gpu && !gpu->simulated() ? gpu->name : "";
  options.tuned = file.For(options.tuned_on, arch.number);
  return options;
}

}  // namespace detfuse
