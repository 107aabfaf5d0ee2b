#include "compiler/advice.h"

#include "absl/strings/ascii.h"
#include "compiler/flags.h"
#include "frontend/onnx/remedies.h"

namespace detfuse {

std::string FlagsOf(const LoadOptions& options) {
  std::vector<std::string> flags = ListOf(options.shapes, [](const auto& input) {
    return Cat("--shape=", input.first, "=", Join(input.second, ","));
  });
  for (const std::string& name : options.from) flags.push_back("--from=" + name);
  for (const std::string& name : options.to) flags.push_back("--to=" + name);
  return ShellCommand(flags);
}

std::string AdviceFor(std::string_view bytes, const Path& path, const LoadOptions& options) {
  const StatusOr<Remedies> remedies = FindRemedies(bytes, path, options);
  if (!remedies.ok() || remedies->refused == 0) return "";
  std::string lines;
  const auto suggest = [&](const std::string& what, const LoadOptions& changed) {
    const std::string flags = FlagsOf(changed);
    // A terminal would obey a name's control characters.
    if (std::ranges::none_of(flags, absl::ascii_iscntrl)) lines += Cat("\n", what, ":\n  ", flags);
  };
  const auto suggest_cut = [&](const auto& piece, std::string_view where) {
    if (!piece) return;
    suggest(Cat("What comes ", where, " compiles, ", piece->nodes, " of its ", remedies->nodes,
                " nodes, with"),
            {.from = piece->from, .to = piece->to});
  };
  if (!remedies->shapes.empty())
    suggest("All of it compiles at a fixed size, such as", {.shapes = remedies->shapes});
  suggest_cut(remedies->before, "before");
  if (remedies->after && !remedies->after->from.empty()) suggest_cut(remedies->after, "after");
  return Cat(lines,
             "\nIn ONNX Runtime, detfuse's provider runs what compiles and leaves it the rest. "
             "`detfuse explain` shows those parts, and `detfuse ops` lists the operators");
}

}  // namespace detfuse
