// `bisect`: halves the budget of rewrites until one rewrite parts a right answer from a fault.
#include "absl/strings/str_split.h"
#include "ir/lexer.h"
#include "tools/debug/check.h"
#include "tools/debug/fault.h"
#include "tools/debug/history.h"

namespace detfuse {
namespace {

// A constant's elements would drown the ops.
std::string Shortened(const std::string& line) {
  const size_t list = line.find(" = constant ["), comma = line.find(',', list),
               end = line.find(']', list);
  return comma < end ? Cat(line.substr(0, comma), ", ...", line.substr(end)) : line;
}

Case Limited(const Case& subject, int64_t budget) {
  Case limited = subject.Clone();
  limited.flags.options.max_rewrites = budget;
  return limited;
}

Status ReportNoRewrite(const Case& subject, const Results& expected) {
  std::cout << "No rewrite is at fault: it remains with --max-rewrites=0.\n";
  Case plain = Limited(subject, 0);
  if (std::exchange(plain.flags.options.precision, Precision::kFp32) != Precision::kFp32) {
    ASSIGN_OR_RETURN(const Outcome trial, Try(plain, expected));
    if (!trial.fault) std::cout << "The precision is. Turn it off with: --precision=fp32\n";
  }
  plain = Limited(subject, 0);
  const auto find = [&](const Send& send) {
    const StatusOr<Job> job = plain.Prepare();
    if (const auto kernel = job.ok() ? FindWrongKernel(*job) : job.status(); kernel.ok())
      send(*kernel);
  };
  ASSIGN_OR_RETURN(const Ending ending, RunInChild(plain.flags.timeout, find));
  for (const std::string& message : ending.messages) std::cout << message << "\n";
  return {};
}

// Each pass's name, and then its text, for as far as the passes get.
StatusOr<std::vector<std::string>> Texts(const Case& limited) {
  const auto compile = [&](const Send& send) {
    StatusOr<Job> job = limited.Prepare();
    if (!job.ok()) return;
    History history;
    job->options.source_only = true;
    job->options.observe = [&](const std::string& pass, const Graph& graph) {
      Graph live = graph.Clone();
      live.RemoveDeadNodes();
      history.Record(pass, live);
      send(pass);
      send(history.texts.back().second);
    };
    Compile(limited.model, job->options).status().IgnoreError();
  };
  ASSIGN_OR_RETURN(const Ending ending, RunInChild(limited.flags.timeout, compile));
  return ending.messages;
}

Status PrintChange(const Case& subject, int64_t number, const std::string& label) {
  ASSIGN_OR_RETURN(const std::vector<std::string> without, Texts(Limited(subject, number - 1)));
  ASSIGN_OR_RETURN(const std::vector<std::string> with, Texts(Limited(subject, number)));
  for (size_t i = 1; i < std::min(without.size(), with.size()); i += 2) {
    if (without[i] == with[i]) continue;
    std::cout << "\nThe IR after " << with[i - 1] << ", without it (-) and with it (+):\n"
              << Join(Diff(without[i], with[i]), "\n", Shortened) << "\n\n";
    return {};
  }
  if (with.empty()) return {};
  std::cout << (with.size() < without.size() ? "\nThe passes stop at it."
                                             : "\nIt leaves the IR as it is.")
            << " The node, after " << with.end()[-2] << ":\n";
  const std::vector<std::string> lines = absl::StrSplit(with.back(), '\n');
  for (const std::string& line : lines) {
    if (line.ends_with(" from " + Quoted(label)) ||
        line.find(Cat("%", PrintName(label), " = ")) != std::string::npos)
      std::cout << line << "\n";
  }
  std::cout << "\n";
  return {};
}

Status Report(const Case& subject, const Results& expected, int64_t number,
              const std::string& rewrite) {
  const std::string rule = rewrite.substr(0, rewrite.find('@')),
                    label = rewrite.substr(rule.size() + 1);
  std::cout << Cat("Rewrite ", number, " is at fault: ", rule, " at ", Quoted(label), "\n");
  RETURN_IF_ERROR(PrintChange(subject, number, label));
  // The same mistake may be made at other nodes.
  for (const std::string& entry : {rewrite, rule}) {
    Case cured = subject.Clone();
    cured.flags.options.disable.insert(entry);
    ASSIGN_OR_RETURN(const Outcome trial, Try(cured, expected));
    std::cout << (entry == rewrite ? "Turn it off with: " : "Turn the rule off with: ")
              << ShellCommand({"--disable=" + entry})
              << (trial.fault ? "  (a fault remains)\n" : "  (the result is then right)\n");
    if (!trial.fault) return {};
  }
  std::cout << Cat("Stop before it with: --max-rewrites=", number - 1,
                   "  (the result is then right)\n");
  return {};
}

}  // namespace

Status BisectCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(Case subject, LoadCase(flags));
  subject.rounding_runs = 0;
  ASSIGN_OR_RETURN(const Results expected, Expect(subject));
  // Any limit makes a text's own groups give way, so the search starts under one too.
  const int64_t budget = std::min(subject.flags.options.max_rewrites, int64_t{1} << 40);
  ASSIGN_OR_RETURN(const Outcome given, Try(subject, expected));
  if (!given.fault)
    return InvalidArgumentError(given.fault.text, ", so there is nothing to bisect");
  std::cout << "Fault: " << given.fault.text << "\n";
  const bool own_groups = !subject.model.Groups().empty();
  ASSIGN_OR_RETURN(const Outcome all, own_groups ? Try(Limited(subject, budget), expected) : given);
  if (!all.fault) {
    std::cout
        << "It goes when the text is fused afresh, so its own groups or lanes are at fault.\n";
    return {};
  }
  int64_t right = -1, wrong = all.rewrites.size();
  while (wrong - right > 1) {
    const int64_t middle = right + (wrong - right) / 2;
    ASSIGN_OR_RETURN(const Outcome trial, Try(Limited(subject, middle), expected));
    const bool same = trial.fault.kind == all.fault.kind;
    Note("with ", middle, " of the rewrites it is ",
         same          ? "wrong"
         : trial.fault ? "wrong in another way"
                       : "right");
    (same ? wrong : right) = middle;
  }
  return wrong == 0 ? ReportNoRewrite(subject, expected)
                    : Report(subject, expected, wrong, all.rewrites[wrong - 1]);
}

}  // namespace detfuse
