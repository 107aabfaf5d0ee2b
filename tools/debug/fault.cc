#include "tools/debug/fault.h"

#include "absl/strings/ascii.h"
#include "tools/debug/check.h"
#include "tools/debug/ties.h"

namespace detfuse {
namespace {

StatusOr<Fault> RunAndCompare(const Case& subject, Results expected) {
  ASSIGN_OR_RETURN(Job job, subject.Prepare());
  const auto& [flags, model, inputs, device, options, selected] = job;
  ASSIGN_OR_RETURN(Compiled compiled, Compile(model, options));
  ASSIGN_OR_RETURN(const Results got, RunPlan(device, flags, std::move(compiled.plan), inputs));
  RETURN_IF_ERROR(SettleTies(job, got, expected).status());

  // The first output that `slack_of` does not excuse, or "". A few runs excuse most, but a rare
  // outcome, such as the low bits of a huge number, takes many.
  const auto unexplained = [&](double allowed, const auto& slack_of) -> StatusOr<std::string> {
    for (int runs = 2;; runs = std::min(runs * 12, subject.rounding_runs)) {
      ASSIGN_OR_RETURN(const std::vector<Tensor> slack, slack_of(job, expected, runs));
      ASSIGN_OR_RETURN(std::string text, DescribeWrong(job.model, got, expected, allowed, slack));
      if (text.empty() || runs >= subject.rounding_runs) return text;
    }
  };
  const double tolerance = SettledTolerance(model, options.precision);
  ASSIGN_OR_RETURN(const std::string wrong, DescribeWrong(model, got, expected, tolerance));
  const std::string where = Cat("with --device ", device.kind, " (", ArchName(options), ", ",
                                NameIn(kPrecisions, options.precision), ")");
  if (wrong.empty() && subject.window_slack) {
    ASSIGN_OR_RETURN(const auto leak, unexplained(0, subject.window_slack));
    if (!leak.empty())
      return Fault{Fault::kWrongAnswer,
                   Cat(where, ", beyond what its own window explains, ", leak)};
  }
  if (wrong.empty()) return Fault{Fault::kNone, Cat(where, " the result agrees with ref")};
  if (subject.rounding_runs == 0) return Fault{Fault::kWrongAnswer, Cat(where, ", ", wrong)};
  ASSIGN_OR_RETURN(const auto rest, unexplained(tolerance, RoundingSlack));
  return rest.empty() ? Fault{Fault::kRounding, Cat(where, ", ", wrong)}
                      : Fault{Fault::kWrongAnswer, Cat(where, ", ", rest)};
}

}  // namespace

std::string Gist(std::string_view text) {
  std::string gist;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && text[i] != '\n'; ++i) {
    if (quoted && text[i] == '\\')
      ++i;
    else if (text[i] == '"')
      quoted = !quoted;
    else if (!quoted && text.substr(i).starts_with("0x"))
      i = std::min(text.find_first_not_of("0123456789abcdef", i + 2), text.size()) - 1;
    else if (!quoted && (absl::ascii_isalpha(text[i]) || text[i] == '_'))
      gist += text[i];
    else if (!quoted && text[i] == ' ' && !gist.ends_with(' '))
      gist += ' ';
  }
  return gist;
}

bool Fault::Resembles(const Fault& other) const {
  if (kind == kError || kind == kCrash) return kind == other.kind && Gist(text) == Gist(other.text);
  return kind == other.kind;
}

StatusOr<Results> Expect(const Case& subject) {
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, subject.OrderedInputs());
  return Interpret(subject.model, inputs, subject.flags.options.threads);
}

Fault Examine(const Case& subject, const Results& expected) {
  const StatusOr<Fault> fault = RunAndCompare(subject, expected);
  return fault.ok() ? *fault : Fault{Fault::kError, Cat("it fails: ", fault.status().message())};
}

Fault CrashOf(const Ending& ending) {
  if (ending.death.empty()) return {};
  const std::string output(absl::StripAsciiWhitespace(ending.output));
  return {Fault::kCrash, Cat(ending.death == kHang ? "it hangs: " : "it crashes: ", ending.death,
                             output.empty() ? "" : "\n", output)};
}

StatusOr<Outcome> Try(const Case& subject, const Results& expected) {
  // A message starts with its kind: `r` for a rewrite, `m` for the machine, or a fault's digit.
  const auto work = [&](const Send& send) {
    std::cerr.setstate(std::ios::failbit);  // No notes.
    if (const Status status = subject.Prepare().status(); !status.ok())
      return send(Cat("m", status.message()));
    Case watched = subject.Clone();
    watched.flags.options.on_rewrite = [&](const std::string& rewrite) { send("r" + rewrite); };
    const Fault fault = Examine(watched, expected);
    send(Cat(static_cast<int>(fault.kind), fault.text));
  };
  ASSIGN_OR_RETURN(const Ending ending, RunInChild(subject.flags.timeout, work));
  Outcome outcome{CrashOf(ending)};
  for (const std::string& message : ending.messages) {
    if (message[0] == 'm') return UnavailableError(message.substr(1));
    if (message[0] == 'r') {
      outcome.rewrites.push_back(message.substr(1));
    } else {
      outcome.fault = {static_cast<Fault::Kind>(message[0] - '0'), message.substr(1)};
    }
  }
  return outcome;
}

}  // namespace detfuse
