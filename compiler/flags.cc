#include "compiler/flags.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace detfuse {

std::string ArchName(const CompileOptions& options) {
  return options.cpu ? Cat(options.cpu->isa)
                     : Cat("sm_", options.arch, options.hopper() ? "a" : "");
}

std::vector<std::string> FlagsOf(const Graph& graph, const PassOptions& options) {
  std::vector<std::string> flags;
  if (options.precision != Precision::kFp32)
    flags.push_back(Cat("--precision=", NameIn(kPrecisions, options.precision)));
  if (!options.fuse) flags.emplace_back("--no-fuse");
  if (options.native_edges) flags.emplace_back("--native-edges");
  if (options.limits_rewrites()) flags.push_back(Cat("--max-rewrites=", options.max_rewrites));
  for (const std::string& rule : options.disable) flags.push_back("--disable=" + rule);
  const Choices choices = Choices::Resolve(graph, options).value_or(Choices());
  for (const std::string& label : choices.excluded()) flags.push_back("--exclude=" + label);
  for (const std::string& label : choices.kept()) flags.push_back("--keep-fp32=" + label);
  return flags;
}

std::string ShellCommand(const std::vector<std::string>& words) {
  return Join(words, " ", [](const std::string& word) {
    const auto plain = [](char c) {
      return absl::ascii_isalnum(c) || std::string_view("+,-./:=@_").find(c) != std::string::npos;
    };
    if (!word.empty() && std::ranges::all_of(word, plain)) return word;
    return Cat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
  });
}

}  // namespace detfuse
