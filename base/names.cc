#include "base/names.h"

#include <fnmatch.h>

#include <algorithm>
#include <locale>
#include <set>
#include <tuple>

namespace detfuse {
namespace {

// The fewest edits that make `wanted` a part of `name`, whatever their case.
int Distance(std::string_view wanted, std::string_view name) {
  std::vector<int> edits(name.size() + 1);  // For each end of the part.
  for (const char c : wanted) {
    int diagonal = edits[0];
    edits[0] += c != '*';
    for (size_t i = 1; i < edits.size(); ++i) {
      const std::locale& classic = std::locale::classic();
      const bool same = std::tolower(c, classic) == std::tolower(name[i - 1], classic);
      const int best = c == '*' ? std::min(edits[i], edits[i - 1])
                                : std::min({diagonal + !same, edits[i] + 1, edits[i - 1] + 1});
      diagonal = std::exchange(edits[i], best);
    }
  }
  return std::ranges::min(edits);
}

}  // namespace

std::string NearNames(std::string_view wanted, std::vector<std::string> names) {
  constexpr size_t kShown = 4, kCompared = 256;
  std::set<std::tuple<int, size_t, std::string>> ranked;
  for (std::string& name : names) {
    if (name.empty()) continue;
    const int distance = Distance(wanted.substr(0, kCompared), name);
    const size_t length = name.size();
    ranked.emplace(distance, length, std::move(name));
    if (ranked.size() > kShown) ranked.erase(--ranked.end());
  }
  if (ranked.empty()) return "";
  return Cat("; the nearest are ",
             Join(ranked, ", ", [](const auto& entry) { return Quoted(std::get<2>(entry)); }));
}

bool Matches(const std::string& pattern, const std::string& name) {
  return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

Status CheckPatterns(const std::vector<std::string>& patterns,
                     const std::vector<std::string>& names, std::string_view purpose) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(names, std::bind_front(Matches, pattern)))
      return InvalidArgumentError("no node to ", purpose, " matches ", Quoted(pattern),
                                  NearNames(pattern, names));
  }
  return {};
}

}  // namespace detfuse
