#include "tools/parts.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "frontend/onnx/partition.h"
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

void PrintPart(const OnnxPart& part) {
  constexpr size_t kShown = 6;
  std::vector<std::pair<std::string, int>> counts(part.operators.begin(), part.operators.end());
  std::ranges::stable_sort(counts, std::greater(), &std::pair<std::string, int>::second);
  counts.resize(std::min(counts.size(), kShown));
  std::cout << Cat(
      "  ", part.nodes.size(), part.nodes.size() == 1 ? " node: " : " nodes: ",
      Join(counts, ", ", [](const auto& count) { return Cat(count.second, " ", count.first); }),
      part.operators.size() > kShown ? ", ..." : "", "\n   ", Flags("--from", part.from),
      Flags("--to", part.to), "\n");
}

}  // namespace

void PrintParts(const Path& model, const LoadOptions& options, bool json) {
  const StatusOr<OnnxPartition> partition =
      PartitionOnnx(ReadFile(model).value_or(""), model, options);
  if (!partition.ok() || partition->parts.empty()) return;
  if (!json) {
    std::cout << "The parts that would compile:\n";
    std::ranges::for_each(partition->parts, PrintPart);
    std::cout << "Left to the host:\n";
    for (const std::string& line : partition->left) std::cout << "  " << line << "\n";
    return;
  }
  Json list = Json::array();
  for (const OnnxPart& part : partition->parts) {
    list.push_back({{"nodes", part.nodes.size()},
                    {"operators", part.operators},
                    {"from", part.from},
                    {"to", part.to}});
  }
  PrintJson({{"parts", list}, {"left", partition->left}, {"imported", partition->imported}});
}

}  // namespace detfuse
