#include "tools/debug/reduce.h"

#include <unistd.h>

#include "absl/hash/hash.h"
#include "base/stopwatch.h"
#include "ir/text.h"
#include "tools/debug/edits.h"
#include "tools/debug/scratch.h"

namespace detfuse {
namespace {

StatusOr<Fault> RunTest(const Case& subject) {
  ASSIGN_OR_RETURN(const ScratchFolder folder, CreateScratchFolder());
  const Path file = *folder / subject.flags.output.filename();
  RETURN_IF_ERROR(SaveCase(subject, file));
  const std::string line = Cat(subject.flags.test, " ", ShellCommand({file}), " </dev/null");
  ASSIGN_OR_RETURN(const Ending ending, RunInChild(subject.flags.timeout, [&](const Send&) {
                     execl("/bin/sh", "sh", "-c", line.c_str(), nullptr);
                     _exit(127);
                   }));
  if (ending.death.empty()) return Fault{Fault::kTestHolds, "the test command exits 0"};
  return Fault{Fault::kNone, Cat(ending.death, ending.output.empty() ? "" : "\n", ending.output)};
}

// A candidate that the interpreter refuses is no candidate.
StatusOr<Fault> FaultOf(const Case& subject) {
  ASSIGN_OR_RETURN(const Results expected, subject.inputs ? Expect(subject) : Results());
  if (!subject.flags.test.empty()) return RunTest(subject);
  ASSIGN_OR_RETURN(const Outcome trial, Try(subject, expected));
  return trial.fault;
}

size_t Fingerprint(const Case& subject) {
  WeightFile weights("");
  std::string all = Print(subject.model, weights) + Join(CallFlags(subject.flags), " ");
  for (const NamedTensors& tensors : {weights.tensors(), subject.inputs.value_or(NamedTensors())}) {
    for (const auto& [name, tensor] : tensors)
      all += Bracketed(tensor.shape) + ToBytes(tensor).value_or("");
  }
  return absl::Hash<std::string>()(all);
}

class Reducer {
 public:
  Reducer(Reduced start, const std::function<void(const Case&)>& progress)
      : best_(std::move(start)), progress_(progress), seen_({Fingerprint(best_.subject)}) {}

  Reduced Run() && {
    Accepts([](Case&) { return Status(); });
    // Trials of a large model cost most, so what cuts the most for the fewest of them goes first.
    for (int before = -1; std::exchange(before, accepted_) != accepted_;) {
      Exhaust(OutputEdits);
      DropRuns();
      Exhaust(CallEdits);
      Exhaust(OpEdits);
      Exhaust(ShapeEdits);
      Exhaust(AttributeEdits);
      if (before == accepted_) Exhaust(ValueEdits);
    }
    Accepts(Anonymize);
    return std::move(best_);
  }

 private:
  bool Accepts(const Edit& edit) {
    if (!best_.stopped.ok()) return false;
    Case candidate = best_.subject.Clone();
    if (!edit(candidate).ok() || !Resolve(candidate).ok() ||
        !seen_.insert(Fingerprint(candidate)).second)
      return false;
    ++best_.trials;
    const StatusOr<Fault> fault = FaultOf(candidate);
    if (!fault.ok() && fault.status().code() != StatusCode::kInvalidArgument)
      best_.stopped = fault.status();
    if (!fault.ok() || !fault->Resembles(best_.fault)) return false;
    best_.subject = std::move(candidate);
    best_.fault = *fault;
    ++accepted_;
    if (progress_) progress_(best_.subject);
    return true;
  }

  // After a success it goes on from the same place in a new list, since those before just failed.
  void Exhaust(Edits (*list)(const Case&)) {
    Edits edits = list(best_.subject);
    for (size_t i = 0; i < edits.size();) {
      if (Accepts(edits[i])) {
        edits = list(best_.subject);
      } else {
        ++i;
      }
    }
  }

  void DropRuns() {
    for (int count = CountOps(best_.subject.model) / 2; count > 0; count /= 2) {
      while (Accepts(std::bind_front(DropLastOps, count))) Exhaust(OutputEdits);
      while (Accepts(std::bind_front(DropFirstOps, count))) continue;
    }
  }

  Reduced best_;
  const std::function<void(const Case&)>& progress_;
  absl::flat_hash_set<size_t> seen_;
  int accepted_ = 0;
};

}  // namespace

StatusOr<Reduced> Reduce(Case subject, const std::function<void(const Case&)>& progress) {
  ASSIGN_OR_RETURN(const Choices choices, Choices::Resolve(subject.model, subject.flags.options));
  subject.flags.options.exclude.assign(choices.excluded().begin(), choices.excluded().end());
  subject.flags.options.keep_fp32.assign(choices.kept().begin(), choices.kept().end());
  subject.model.sources.clear();
  NameNodes(subject.model);
  const Stopwatch stopwatch;
  ASSIGN_OR_RETURN(const Fault fault, FaultOf(subject));
  if (!fault && subject.flags.test.empty())
    return InvalidArgumentError(fault.text, ", so there is nothing to reduce");
  if (!fault)
    return InvalidArgumentError("the test must exit 0 on the whole model, but it ends with ",
                                fault.text);
  // A smaller case that takes much longer has another fault.
  subject.flags.timeout =
      std::min<double>(subject.flags.timeout, 60 + stopwatch.Milliseconds() / 100);
  return Reducer({std::move(subject), fault, 1}, progress).Run();
}

Status ReduceCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(Case subject, LoadCase(flags));
  std::vector<Path> paths = {flags.output, flags.output.string() + ".safetensors"};
  for (size_t i = 0; i < subject.model.InputPorts().size(); ++i)
    paths.push_back(InputPath(flags.output, Cat("x", i)));  // As `Anonymize` names them.
  RETURN_IF_ERROR(CheckWritable(paths));                    // Before the hours that it may take.
  const Path folder = flags.output.parent_path() / ".";
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  if (access(folder.c_str(), W_OK) != 0)
    return UnavailableError("cannot write ", flags.output.string());
  CatchInterrupts();
  const int given = CountOps(subject.model);
  int ops = given;
  ASSIGN_OR_RETURN(const Reduced reduced, Reduce(std::move(subject), [&](const Case& smaller) {
                     if (CountOps(smaller.model) < ops)
                       Note("ops left: ", ops = CountOps(smaller.model));
                   }));
  if (!reduced.stopped.ok()) Note("stopping early: ", reduced.stopped.message());
  RETURN_IF_ERROR(SaveCase(reduced.subject, flags.output));
  WeightFile weights(flags.output.filename().string() + ".safetensors");
  std::cout << Cat("Reduced ", given, " ops to ", CountOps(reduced.subject.model), " in ",
                   reduced.trials, " trials, and wrote ", flags.output.string(), ":\n\n",
                   Print(reduced.subject.model, weights), "\nFault: ", reduced.fault.text, "\n");
  if (reduced.fault.kind == Fault::kRounding)
    std::cout << "Rounding at this precision can explain it: the model magnifies small errors.\n";
  if (flags.test.empty())
    std::cout << "Replay: " << RunCommandFor(reduced.subject, flags.output) << "\n";
  return {};
}

}  // namespace detfuse
