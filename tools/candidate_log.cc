// The file that `--candidate-log` names. docs/tuning.md has its format.
#include <cstring>
#include <fstream>

#include "tools/job.h"
#include "tools/json.h"

namespace detfuse {

StatusOr<TuneObserver> OpenCandidateLog(const Path& path, const GpuExecutable& executable) {
  if (path.empty()) return TuneObserver();
  const Sources& sources = Sources::Current();
  RETURN_IF_ERROR(sources.CheckSpared(path));
  mknod(path.c_str(), S_IFREG | sources.ModeIn(path.parent_path() / "."), 0);  // If it is new.
  const auto file = std::make_shared<std::ofstream>(path, std::ios::app);
  const auto flush = [file, path] {
    return file->flush()
               ? OkStatus()
               : UnavailableError("cannot write ", path.string(), ": ", std::strerror(errno));
  };
  RETURN_IF_ERROR(flush());
  return
      [file, flush, &executable](const Step& step, const Variant& variant, const Bindings& bindings,
                                 const std::optional<StatusOr<double>>& outcome) {
        Json line = {{"version", 1},
                     {"gpu", executable.gpu().info().name},
                     {"step", step.name},
                     {"shape", step.shape},
                     {"candidate", variant.candidate},
                     {"predicted_us", variant.predicted_microseconds}};
        for (const auto& [symbol, assumed] : executable.plan().typical_sizes)
          line["sizes"][symbol] = {{"predicted", assumed}, {"measured", bindings.at(symbol)}};
        line["event"] = !outcome ? "launch" : outcome->ok() ? "pass" : "fail";
        if (outcome && !outcome->ok()) line["error"] = Cat(outcome->status().message());
        if (outcome && outcome->ok() && **outcome > 0) line["measured_us"] = **outcome;
        *file << line.dump(-1, ' ', false, Json::error_handler_t::replace) << "\n";
        return flush();
      };
}

}  // namespace detfuse
