#include "runtime/probation.h"

#include "runtime/trial.h"

namespace detfuse {
namespace {

constexpr std::string_view kPassed = "passed\n", kFailed = "failed: ";

// The name stands for the kernels, the GPU and the driver.
Path RecordOf(const LoadedPlan& loaded, const Variant& variant, const Path& folder) {
  std::string key = Cat(loaded.gpu().info().name, "\n", loaded.gpu().driver().version);
  for (const Launch& launch : variant.launches) key += loaded.plan().modules[launch.module].binary;
  return folder / Cat(std::hash<std::string>()(key), ".txt");
}

}  // namespace

std::string Probation::Objection(const LoadedPlan& loaded, const Step& step, const Variant& variant,
                                 const Bindings& bindings, cu::Stream stream, bool capturing) {
  const std::lock_guard lock(mutex_);
  auto& [verdict, warned] = cases_[&variant];
  if (verdict) return *verdict;
  const Path record =
      options_.records.empty() ? Path() : RecordOf(loaded, variant, options_.records);
  const std::string known = record.empty() ? "" : ReadFile(record).value_or("");
  if (known == kPassed) {
    verdict = "";
  } else if (known.starts_with(kFailed)) {
    verdict = Cat("it failed an earlier check, as ", record.string(), " records");
  } else if (capturing) {
    const std::string reason = "it has yet to be checked; run the plan once outside a capture";
    if (!std::exchange(warned, true))
      options_.warn(Cat(step.name, " is captured without ", variant.description, ": ", reason));
    return reason;
  } else if (const StatusOr<Trial> trial = Trial::Start(loaded, step, bindings, stream);
             !trial.ok()) {
    verdict = Cat("it could not be checked: ", trial.status().message());
  } else {
    const Status status = trial->Check(variant);
    verdict = status.ok() ? "" : Cat("it failed its check: ", status.message());
    // With no record the check is merely repeated.
    if (!record.empty()) {
      WriteFiles({{record, status.ok() ? Cat(kPassed) : Cat(kFailed, status.message(), "\n")}})
          .IgnoreError();
    }
  }
  if (!verdict->empty())
    options_.warn(Cat(step.name, " falls back from ", variant.description, ": ", *verdict));
  return *verdict;
}

}  // namespace detfuse
