#include "tools/debug/summary.h"

#include "absl/strings/str_format.h"
#include "runtime/tensor.h"
#include "tools/debug/diagram.h"
#include "tools/debug/work.h"

namespace detfuse {
namespace {

constexpr size_t kShown = 5;

// Some kernels, and their work together.
struct Row {
  std::string html;
  int kernels = 0;
  double flops = 0, bytes = 0;
  double cost = 0;  // In bytes, or in the operations that take as long.
};

void operator+=(Row& sum, const Row& row) {
  sum = {sum.html, sum.kernels + row.kernels, sum.flops + row.flops, sum.bytes + row.bytes,
         sum.cost + row.cost};
}

// A roofline: a kernel waits either for its arithmetic or for its memory.
Row RowOf(const Graph& fused, const Plan& plan, const Step& step, const Bindings& sizes) {
  const double flops_per_byte = plan.on_cpu() ? 8 : step.kind == "conv_mma" ? 100 : 12;
  const StepWork work = WorkOf(fused, step, sizes);
  return {
      Cat("<a href='#", Escaped(step.name), "'>", Escaped(step.name), "</a> <span class='quiet'>",
          step.sources.empty() ? "" : Escaped(step.sources[0]), "</span>"),
      1, work.flops, work.bytes, std::max(work.flops / flops_per_byte, work.bytes)};
}

std::string Amount(double value, std::string_view unit) {
  const int power = std::clamp(static_cast<int>(std::log10(value + 0.5) / 3), 0, 4);
  return absl::StrFormat("%.3g %s%s", value / std::pow(1000, power),
                         std::array{"", "k", "M", "G", "T"}[power], Cat(unit));
}

std::string Table(std::string_view title, std::vector<Row> rows, const Row& total, size_t most) {
  if (rows.empty()) return "";
  std::ranges::stable_sort(rows, std::greater(), &Row::cost);
  rows.resize(std::min(rows.size(), most));
  std::string html = Cat("<table><tr><th>", title,
                         "<th>Kernels<th>Arithmetic<th>Memory<th colspan='2'>Share of the work");
  for (const Row& row : rows) {
    const double share = total.cost > 0 ? row.cost / total.cost : 0;
    html += Cat("\n<tr><td>", row.html, "<td>", row.kernels, "<td>", Amount(row.flops, "FLOP"),
                "<td>", Amount(row.bytes, "B"),
                absl::StrFormat("<td>%.1f%%<td><meter value='%.3f'></meter>", 100 * share, share));
  }
  return html + "</table>\n";
}

// The words by which a refusal may name a step: its own name, or the label of one of its nodes.
std::set<std::string> NamesOf(const Graph& fused, const Step& step) {
  std::set<std::string> names = {step.name};
  for (const auto& [position, region] : step.computes)
    names.insert(Quoted(LabelOf(*std::next(fused.nodes.begin(), position))));
  return names;
}

bool Touches(const Reason& reason, const std::set<std::string>& names) {
  // A pass may since have changed the op, whose name comes before the label.
  return std::ranges::any_of(reason.nodes, [&](const std::string& node) {
    return names.contains(node.substr(node.find(' ') + 1));
  });
}

}  // namespace

std::string Summary(const Graph& fused, const Plan& plan, const std::vector<Reason>& reasons,
                    const Bindings& sizes) {
  const std::vector<Row> kernels =
      ListOf(plan.steps, [&](const Step& step) { return RowOf(fused, plan, step, sizes); });
  Row total;
  std::map<std::string, Row> kinds;
  for (size_t i = 0; i < kernels.size(); ++i) {
    total += kernels[i];
    kinds.try_emplace(plan.steps[i].kind, Row{plan.steps[i].kind}).first->second += kernels[i];
  }
  const auto names = ListOf(plan.steps, [&](const Step& step) { return NamesOf(fused, step); });
  std::vector<Row> refusals;
  for (const Reason& reason : reasons) {
    Row row{Cat("<a href='#refusal", refusals.size(), "'>", Escaped(reason.rule),
                "</a>: ", Escaped(reason.reason), " <span class='quiet'>",
                reason.nodes.empty() ? "" : Escaped(reason.nodes.back()), "</span>")};
    for (size_t i = 0; i < kernels.size(); ++i) {
      if (Touches(reason, names[i])) row += kernels[i];
    }
    refusals.push_back(std::move(row));
  }
  const std::string inputs = Join(plan.inputs, ", ", [&](const Port& port) {
    return Cat("<code>", Escaped(port.name), Bracketed(Evaluate(port.type.shape, sizes)),
               "</code>");
  });
  return Cat("<p>The plan has <b>", Counted(kernels.size(), "kernel"), "</b> and <b>",
             Counted(reasons.size(), "refusal"), "</b>. A run on ", inputs, " computes ",
             Amount(total.flops, "FLOP"), " and moves ", Amount(total.bytes, "B"),
             ".\n<p class='quiet'>The shares are estimates from each kernel's arithmetic or memory "
             "traffic, whichever takes longer, with every count at its bound. <code>--input</code> "
             "sets the sizes, and <code>detfuse bench --profile</code> measures times.\n",
             Table("Kind of kernel", ListOf(kinds, [](const auto& kind) { return kind.second; }),
                   total, SIZE_MAX),
             Table("Costliest kernels", kernels, total, kShown),
             Table("Costliest refusals, by the kernels that they touch", refusals, total, kShown));
}

}  // namespace detfuse
