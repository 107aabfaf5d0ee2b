#include "ort/fallback.h"

namespace detfuse::ort {

void Fallback::Open(const std::string& model, Ort::SessionOptions options) try {
  options.DisableProfiling();
  options.SetOptimizedModelFilePath("");
  options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);  // The host reports its errors.
  options.AddConfigEntry(kMark, "1");
  if (options.HasConfigEntry("session.disable_cpu_ep_fallback"))
    options.AddConfigEntry("session.disable_cpu_ep_fallback", "0");
  // Its threads must not spin while the host's work.
  if (!options.HasConfigEntry("session.force_spinning_stop"))
    options.AddConfigEntry("session.force_spinning_stop", "1");
  session_ = Ort::Session(env_, model.data(), model.size(), options);
} catch (const Ort::Exception&) {
  session_ = Ort::Session(nullptr);
}

Ort::Session* Fallback::session(const std::function<void(std::string&)>& add_weights) {
  std::call_once(opened_, [&] {
    std::string model = model_;
    add_weights(model);
    env_ = Ort::Env(ORT_LOGGING_LEVEL_WARNING, kName);  // The process has only one.
    // The host's options bring its threads and providers, but some suit only the whole model.
    Open(model, host_.Clone());
    if (!session_) Open(model, {});
  });
  return session_ ? &session_ : nullptr;
}

}  // namespace detfuse::ort
