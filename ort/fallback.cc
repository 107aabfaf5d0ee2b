#include "ort/fallback.h"

namespace detfuse::ort {
namespace {

Ort::Session Open(const Ort::Env& env, const std::string& model, Ort::SessionOptions options) try {
  options.DisableProfiling();
  options.SetOptimizedModelFilePath("");
  options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);  // The host reports its errors.
  options.AddConfigEntry(Fallback::kMark, "1");
  if (options.HasConfigEntry("session.disable_cpu_ep_fallback"))
    options.AddConfigEntry("session.disable_cpu_ep_fallback", "0");
  // Its threads must not spin while the host's work.
  if (!options.HasConfigEntry("session.force_spinning_stop"))
    options.AddConfigEntry("session.force_spinning_stop", "1");
  return Ort::Session(env, model.data(), model.size(), options);
} catch (const Ort::Exception&) {
  return Ort::Session(nullptr);
}

}  // namespace

// The host's options bring its threads and providers, but some suit only the whole model.
Fallback::Fallback(const std::string& model, const Ort::SessionOptions& host)
    : session(Open(env, model, host.Clone())) {
  if (!session) session = Open(env, model, {});
}

}  // namespace detfuse::ort
