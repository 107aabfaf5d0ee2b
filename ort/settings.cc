#include "ort/settings.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "detfuse/detfuse.h"
#include "ort/fallback.h"

namespace detfuse::ort {
namespace {

Status Set(Settings& settings, const std::string& key, const std::string& value) {
  static const std::vector<std::string> kPrecisions = {"fp32", "tf32", "fp16", "bf16"};
  constexpr int kMaxThreads = 1024;
  if (key == "precision") {
    settings.precision = std::ranges::find(kPrecisions, value) - kPrecisions.begin();
    if (settings.precision == std::ssize(kPrecisions))
      return InvalidArgumentError(Quoted(value), " is none of ", Join(kPrecisions, ", "));
  } else if (key == "threads") {
    if (!absl::SimpleAtoi(value, &settings.threads) || settings.threads < 0 ||
        settings.threads > kMaxThreads)
      return InvalidArgumentError(Quoted(value), " is no number from 0 to ", kMaxThreads);
  } else if (key == "greedy") {
    bool greedy = false;
    if (!absl::SimpleAtob(value, &greedy))
      return InvalidArgumentError(Quoted(value), " is neither 0 nor 1");
    settings.greedy |= greedy;
  } else if (key == "exclude" || key == "disable" || key == "keep_fp32") {
    (key == "exclude"   ? settings.exclude
     : key == "disable" ? settings.disable
                        : settings.keep_fp32) =
        std::vector<std::string>(absl::StrSplit(value, ',', absl::SkipEmpty()));
  } else if (key == "cache_dir" || key == "dump_dir") {
    (key == "cache_dir" ? settings.cache_dir : settings.dump_dir) = value;
  } else if (key == "tuning") {
    settings.tuning = value;
    return ReadFile(value).status();
  } else {
    return InvalidArgumentError(
        "there is none; there are precision, keep_fp32, exclude, greedy, disable, ",
        "threads, cache_dir, dump_dir and tuning");
  }
  return {};
}

}  // namespace

StatusOr<Settings> Settings::Read(const OrtSessionOptions* session) {
  const std::string prefix = Cat("ep.", kName, ".");
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  Settings settings;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key == "session.disable_cpu_ep_fallback") settings.greedy |= value == "1";
    if (key == Fallback::kMark) settings.fallback = true;
    if (!key.starts_with(prefix)) continue;
    const std::string name = key.substr(prefix.size());
    RETURN_IF_ERROR(Annotate(Set(settings, name, value), Cat("option ", Quoted(name))));
  }
  return settings;
}

// The CUDA provider's `use_tf32` is on by default. cuDNN and cuBLAS obey the variable over it.
int Settings::PrecisionOn(bool gpu) const {
  const bool tf32 = gpu && Environment("NVIDIA_TF32_OVERRIDE") != "0";
  return precision.value_or(tf32 ? DETFUSE_TF32 : DETFUSE_FP32);
}

}  // namespace detfuse::ort
