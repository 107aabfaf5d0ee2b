#include "tools/debug/history.h"

#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "ir/text.h"

namespace detfuse {
namespace {

using Lines = std::vector<std::string>;
using Match = std::pair<size_t, size_t>;

std::string Bare(const std::string& line) { return Cat(absl::StripLeadingAsciiWhitespace(line)); }

// The longest run, in order, of the lines that each text has once. In SSA text that is most.
std::vector<Match> Anchors(const Lines& a, const Lines& b) {
  absl::flat_hash_map<std::string, std::array<std::vector<size_t>, 2>> places;
  for (size_t i = 0; i < a.size(); ++i) places[Bare(a[i])][0].push_back(i);
  for (size_t i = 0; i < b.size(); ++i) places[Bare(b[i])][1].push_back(i);
  std::vector<Match> unique;
  std::vector<int> previous, ends;  // `ends[n]` is the best end of a run of n + 1.
  for (size_t i = 0; i < a.size(); ++i) {
    const auto& [in_a, in_b] = places[Bare(a[i])];
    if (in_a.size() != 1 || in_b.size() != 1) continue;
    const size_t length =
        std::ranges::lower_bound(ends, in_b[0], {}, [&](int end) { return unique[end].second; }) -
        ends.begin();
    previous.push_back(length == 0 ? -1 : ends[length - 1]);
    ends.resize(std::max(ends.size(), length + 1));
    ends[length] = unique.size();
    unique.emplace_back(i, in_b[0]);
  }
  std::vector<Match> run;
  for (int at = ends.empty() ? -1 : ends.back(); at >= 0; at = previous[at])
    run.push_back(unique[at]);
  std::ranges::reverse(run);
  return run;
}

void AppendStretch(std::span<const std::string> a, std::span<const std::string> b, Lines& all) {
  size_t head = 0, tail = 0;
  const size_t most = std::min(a.size(), b.size());
  while (head < most && Bare(a[head]) == Bare(b[head])) ++head;
  while (head + tail < most && Bare(a.rbegin()[tail]) == Bare(b.rbegin()[tail])) ++tail;
  for (const std::string& line : b.first(head)) all.push_back(" " + line);
  for (const std::string& line : a.subspan(head, a.size() - head - tail)) all.push_back("-" + line);
  for (const std::string& line : b.subspan(head, b.size() - head - tail)) all.push_back("+" + line);
  for (const std::string& line : b.last(tail)) all.push_back(" " + line);
}

}  // namespace

void History::Record(const std::string& pass, const Graph& graph) {
  if (texts.empty()) first = graph.Clone();
  last = graph.Clone();
  NameNodes(last);
  texts.emplace_back(pass, Print(last, weights));
}

Lines Diff(const std::string& before, const std::string& after) {
  constexpr int kContext = 2;
  const Lines a = absl::StrSplit(before, '\n', absl::SkipEmpty()),
              b = absl::StrSplit(after, '\n', absl::SkipEmpty());
  std::vector<Match> ends = Anchors(a, b);
  ends.emplace_back(a.size(), b.size());
  Lines all, shown;
  for (Match from; const Match& to : ends) {
    AppendStretch({a.begin() + from.first, a.begin() + to.first},
                  {b.begin() + from.second, b.begin() + to.second}, all);
    if (to.second < b.size()) all.push_back(" " + b[to.second]);
    from = {to.first + 1, to.second + 1};
  }
  bool skipped = false;
  for (int i = 0, count = all.size(); i < count; ++i) {
    const auto changed = [](const std::string& line) { return line[0] != ' '; };
    const bool near = std::any_of(all.begin() + std::max(i - kContext, 0),
                                  all.begin() + std::min(i + kContext + 1, count), changed);
    if (std::exchange(skipped, !near) && near) shown.emplace_back("...");
    if (near) shown.push_back(all[i]);
  }
  return shown;
}

}  // namespace detfuse
