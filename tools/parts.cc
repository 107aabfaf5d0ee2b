#include "tools/parts.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "tools/json.h"

namespace detfuse {
namespace {

// So that the flags can be pasted into a shell, whatever a name holds.
std::string ShellWord(const std::string& word) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("/._-:").find(c) != std::string_view::npos;
  };
  return std::ranges::all_of(word, plain)
             ? word
             : Cat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

std::string Flags(std::string_view flag, const std::vector<std::string>& names) {
  return Join(names, "",
              [&](const std::string& name) { return Cat(" ", flag, "=", ShellWord(name)); });
}

void PrintPart(const Part& part) {
  constexpr size_t kShown = 6;
  std::vector<std::pair<std::string, int>> counts(part.operators.begin(), part.operators.end());
  std::ranges::stable_sort(counts, std::greater(), &std::pair<std::string, int>::second);
  counts.resize(std::min(counts.size(), kShown));
  std::cout << Cat(
      "  ", part.nodes, part.nodes == 1 ? " node: " : " nodes: ",
      Join(counts, ", ", [](const auto& count) { return Cat(count.second, " ", count.first); }),
      part.operators.size() > kShown ? ", ..." : "", "\n   ", Flags("--from", part.from),
      Flags("--to", part.to), "\n");
  if (!part.unshaped.empty())
    std::cout << "    not tried: it needs --shape or --input for "
              << Join(part.unshaped, ", ", Quoted) << "\n";
  if (!part.trial.ok())
    std::cout << "    refused: " << absl::StrReplaceAll(part.trial.message(), {{"\n", "\n    "}})
              << "\n";
}

}  // namespace

void PrintParts(const std::vector<Part>& parts, bool json) {
  if (!json) {
    std::cout << "The largest parts that would compile:\n";
    std::ranges::for_each(parts, PrintPart);
    return;
  }
  Json list = Json::array();
  for (const Part& part : parts) {
    list.push_back({{"nodes", part.nodes},
                    {"operators", part.operators},
                    {"from", part.from},
                    {"to", part.to},
                    {"needs_shapes", part.unshaped},
                    {"refused", Cat(part.trial.message())}});
  }
  PrintJson({{"parts", list}});
}

}  // namespace detfuse
