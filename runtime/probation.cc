#include "runtime/probation.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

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

std::optional<std::string> ReadVerdict(const Path& record) {
  const std::string known = record.empty() ? "" : ReadFile(record).value_or("");
  if (known == kPassed) return "";
  if (!known.starts_with(kFailed)) return std::nullopt;
  return Cat("it failed an earlier check, as ", record.string(), " records");
}

// Without a record the check is merely repeated.
void WriteVerdict(const Path& record, const std::string& text) {
  if (!record.empty()) WriteFiles({{record, text}}).IgnoreError();
}

// Makes processes take turns, so that none mistakes a check under way for one that never ended.
class FolderLock {
 public:
  explicit FolderLock(const Path& folder) {
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    file_ = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
    if (file_ >= 0) flock(file_, LOCK_EX);
  }
  ~FolderLock() {
    if (file_ >= 0) close(file_);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  int file_;
};

}  // namespace

void Probation::Try(const LoadedPlan& loaded, const Step& step, const Variant& variant,
                    const Bindings& bindings, cu::Stream stream, const Path& record, Case& known) {
  const StatusOr<Trial> trial = Trial::Start(loaded, step, bindings, stream);
  if (!trial.ok() || !trial->telling()) {
    known.verdict = Cat("it could not be checked: ",
                        trial.ok() ? "its result hardly varies" : Cat(trial.status().message()));
    return;
  }
  // A real GPU may hang. The simulator reports that, and is slow enough to be interrupted.
  if (!loaded.gpu().info().simulated()) WriteVerdict(record, Cat(kFailed, "it did not end\n"));
  const Status status = trial->Check(variant);
  const int64_t tiles = CountTiles(variant, bindings);
  std::set<std::string> symbols;
  variant.launches[0].blocks.CollectSymbols(symbols);
  symbols.erase(symbols::kMultiprocessors);
  std::string text = "open\n";
  if (!status.ok()) {
    known.verdict = Cat("it failed its check: ", status.message());
    if (status.code() == StatusCode::kDataLoss || !loaded.gpu().Synchronize(stream).ok())
      text = Cat(kFailed, status.message(), "\n");
  } else if (tiles >= kTilesForFullCheck || symbols.empty()) {
    known.verdict = "";
    text = kPassed;
  }
  known.tiles = tiles;
  WriteVerdict(record, text);
}

std::string Probation::Objection(const LoadedPlan& loaded, const Step& step, const Variant& variant,
                                 const Bindings& bindings, cu::Stream stream, bool capturing) {
  const std::lock_guard lock(mutex_);
  Case& known = cases_[&variant];
  if (known.verdict) return *known.verdict;
  if (CountTiles(variant, bindings) <= known.tiles) return "";
  const Path record =
      options_.records.empty() ? Path() : RecordOf(loaded, variant, options_.records);
  if (ReadVerdict(record) == "") return known.verdict.emplace();
  if (capturing) {
    const std::string reason = "it has yet to pass a check; run the plan once outside a capture";
    if (!std::exchange(known.warned, true))
      options_.warn(Cat(step.name, " is captured without ", variant.description, ": ", reason));
    return reason;
  }
  const FolderLock turn(options_.records);
  known.verdict = ReadVerdict(record);
  if (!known.verdict) Try(loaded, step, variant, bindings, stream, record, known);
  const std::string verdict = known.verdict.value_or("");
  if (!verdict.empty())
    options_.warn(Cat(step.name, " falls back from ", variant.description, ": ", verdict));
  return verdict;
}

}  // namespace detfuse
