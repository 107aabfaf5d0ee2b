// Holds random models to the interpreter, and reduces those that fail. `./dev fuzz` runs it.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <atomic>

#include "absl/strings/str_split.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "runtime/artifact.h"
#include "runtime/cpu/thread_pool.h"
#include "tests/fuzz/coverage.h"
#include "tools/debug/reduce.h"
#include "tools/debug/scratch.h"

namespace detfuse {
namespace {

struct Settings {
  std::string device = "cpu";
  int64_t first = 0, count = std::numeric_limits<int32_t>::max();
  double minutes = 1e9;
  int jobs = UsableCores();
  bool no_reduce = false;
  Path output = "build/fuzz";
};

// In memory that the workers share.
struct Tally {
  std::atomic<int64_t> taken, passed, rounding, failed;
};

// Its rewrites, its kernels and the variants that its call takes. Its artifact must also load.
Status NoteCase(const Case& subject, Reached& reached) {
  ASSIGN_OR_RETURN(Job job, subject.Prepare());
  job.options.source_only = true;
  job.options.on_rewrite = [&](const std::string& rewrite) { NoteRewrite(rewrite, reached); };
  ASSIGN_OR_RETURN(const Compiled compiled, Compile(job.model, job.options));
  RETURN_IF_ERROR(DecodeArtifact(EncodeArtifact({compiled.plan})).status());
  ASSIGN_OR_RETURN(const Call call, MakeCall(job.flags, compiled.plan, job.inputs));
  ASSIGN_OR_RETURN(const BoundPlan bound, Bind(compiled.plan, call.inputs, call.outputs));
  NotePlan(compiled.plan, bound.choices, reached);
  return {};
}

// Sends "c" before each case, and then what it reached, "r" if rounding told, and "f" for a fault.
void ExamineAll(const RandomModel& model, const std::vector<Case>& cases, const Send& send) {
  std::cerr.setstate(std::ios::failbit);
  Reached reached;
  NoteModel(model, reached);
  for (const Case& subject : cases) {
    send("c");
    const StatusOr<Results> expected = Expect(subject);
    if (!expected.ok())
      return send(Cat("fthe interpreter refuses it: ", expected.status().message()));
    const Fault fault = Examine(subject, *expected);
    if (fault.kind == Fault::kRounding) send("r");
    if (fault && fault.kind != Fault::kRounding) return send("f" + fault.text);
    if (const Status noted = NoteCase(subject, reached); !noted.ok())
      return send(Cat("f", noted.message()));
  }
  for (const std::string& entry : reached) send("+" + entry);
}

Status Save(const Settings& settings, int64_t seed, Case subject) {
  const Path path = settings.output / Cat(settings.device, "-", seed, ".dfir");
  if (!settings.no_reduce) {
    if (StatusOr<Reduced> reduced = Reduce(subject.Clone()); reduced.ok())
      subject = std::move(reduced->subject);
  }
  if (Path& tuning = subject.flags.tuning; !tuning.empty()) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(tuning));
    tuning = path.filename().replace_extension(".json");
    RETURN_IF_ERROR(WriteFiles({{settings.output / tuning, text}}));
  }
  std::cout << Cat("  ", path.string(), ": ", CountOps(subject.model), " ops\n") << std::flush;
  return SaveCase(subject, path);
}

Status TrySeed(const Settings& settings, int64_t seed, Tally& tally, Reached& reached) {
  constexpr int kSeconds = 300;
  ASSIGN_OR_RETURN(const ScratchFolder folder, CreateScratchFolder());
  const RandomModel model = MakeModel(seed);
  const auto cases = [&] { return MakeCases(model, settings.device, *folder); };
  ASSIGN_OR_RETURN(const Ending ending, RunInChild(kSeconds, [&](const Send& send) {
                     ExamineAll(model, cases(), send);
                   }));
  std::string fault = CrashOf(ending).text;
  int last = -1;
  bool rounding = false;
  for (const std::string& message : ending.messages) {
    last += message == "c";
    rounding |= message == "r";
    if (message[0] == 'f') fault = message.substr(1);
    if (message[0] == '+') reached.insert(message.substr(1));
  }
  ++(!fault.empty() ? tally.failed : rounding ? tally.rounding : tally.passed);
  if (fault.empty()) return {};
  std::cout << Cat("seed ", seed, ", case ", last, ": ", fault, "\n") << std::flush;
  return last < 0 ? OkStatus() : Save(settings, seed, std::move(cases()[last]));
}

// Loads the compiler once, and not in each child.
void WarmUp(const Settings& settings) {
  const StatusOr<ScratchFolder> folder = CreateScratchFolder();
  Case subject = std::move(MakeCases(MakeModel(0), settings.device, *folder.value())[0]);
  std::cerr.setstate(std::ios::failbit);
  Examine(subject, Expect(subject).value());
  std::cerr.clear();
}

Status Campaign(const Settings& settings) {
  ASSIGN_OR_RETURN(const ScratchFolder notes, CreateScratchFolder());
  auto& tally =
      *new (mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          Tally{};
  const Stopwatch stopwatch;
  WarmUp(settings);
  for (int job = 0; job < settings.jobs; ++job) {
    if (fork() != 0) continue;
    Reached reached;
    Status status;
    for (int64_t i = 0; status.ok() && stopwatch.Milliseconds() < settings.minutes * 6e4 &&
                        (i = tally.taken++) < settings.count;)
      status = TrySeed(settings, settings.first + i, tally, reached);
    status.Update(WriteFiles({{*notes / Cat(job), Join(reached, "\n")}}));
    if (!status.ok()) Note(status.message());
    _exit(status.ok() ? 0 : 1);
  }
  bool workers_ok = true;
  for (int status = 0; wait(&status) > 0;) workers_ok &= status == 0;
  Reached reached;
  for (int job = 0; job < settings.jobs; ++job)
    reached.merge(Reached(absl::StrSplit(ReadFile(*notes / Cat(job)).value_or(""), '\n')));
  const bool cpu = settings.device == "cpu";
  std::cout << Cat(settings.device, ", from seed ", settings.first, ", in ",
                   static_cast<int>(stopwatch.Milliseconds() / 1e3), " s: ", tally.passed.load(),
                   " passed, ", tally.rounding.load(),
                   " more passed once rounding was weighed, and ", tally.failed.load(),
                   " failed.\n");
  if (const auto missing = NotReached(reached, cpu, !cpu); !missing.empty())
    std::cout << "Not reached: " << Join(missing, "; ") << "\n";
  return workers_ok && tally.failed == 0 ? OkStatus()
                                         : InvalidArgumentError("the search did not pass");
}

}  // namespace
}  // namespace detfuse

int main(int argc, char** argv) try {
  CLI::App app(
      "Holds random models to the interpreter, fused and unfused, and reduces those that fail.");
  detfuse::Settings settings;
  app.add_option("--device", settings.device)
      ->check(CLI::IsMember({"cpu", "sim"}))
      ->capture_default_str();
  app.add_option("--first", settings.first, "The first seed")->capture_default_str();
  CLI::App* end = app.add_option_group("When to stop")->require_option(1, 2);
  end->add_option("--count", settings.count, "After this many models");
  end->add_option("--minutes", settings.minutes, "After this long");
  app.add_option("--jobs", settings.jobs, "Processes")->check(CLI::Range(1, 1024));
  app.add_flag("--no-reduce", settings.no_reduce, "Save a failure as it is");
  app.add_option("-o", settings.output, "Where failures go")->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  setenv("DETFUSE_OVERSUBSCRIBE", "1", 1);  // A case gets its threads on any machine.
  const detfuse::Status status = detfuse::Campaign(settings);
  if (!status.ok()) detfuse::Note(status.message());
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
