#include "tools/debug/page.h"

#include "absl/strings/str_format.h"
#include "compiler/advice.h"
#include "runtime/explanation.h"
#include "tools/debug/diagram.h"
#include "tools/debug/summary.h"

namespace detfuse {
namespace {

constexpr char kHead[] = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; margin: 0 24px 48px; }
nav { position: sticky; top: 0; background: #fff; border-bottom: 1px solid #ccd; padding: 10px 0; z-index: 1; }
nav a { margin-left: 16px; }
[id] { scroll-margin-top: 52px; }
h2 { margin: 24px 0 8px; } h3 { margin: 0 0 4px; font-size: 14px; }
code, pre, svg { font: 11.6px/1.4 ui-monospace, "DejaVu Sans Mono", Menlo, monospace; }
code { overflow-wrap: anywhere; }
pre { overflow: auto; max-height: 70vh; background: #f6f8fa; padding: 8px; margin: 4px 0; }
pre.wrapped { white-space: pre-wrap; overflow-wrap: anywhere; }
.pair { display: flex; gap: 16px; } .pair > div { flex: 1; min-width: 0; }
.pane { overflow: auto; max-height: 78vh; border: 1px solid #ccd; }
svg { display: block; margin: auto; max-width: 100%; } svg path { fill: none; stroke: #778; }
rect { stroke: #556; } a:hover rect { stroke-width: 2.5; }
text { text-anchor: middle; fill: #1c2128; } text:first-of-type { font-weight: bold; }
section { border: 1px solid #ccd; border-radius: 4px; padding: 8px 12px; margin: 8px 0; }
section:target { border-color: #0969da; box-shadow: 0 0 0 2px #0969da; }
dl { display: grid; grid-template-columns: 7em minmax(0, 1fr); margin: 0; } dt { color: #59636e; } dd { margin: 0; }
table { border-collapse: collapse; margin: 12px 0; width: 100%; max-width: 1000px; }
th, td { text-align: right; white-space: nowrap; padding: 3px 8px; border-bottom: 1px solid #e3e6ea; }
tr > :first-child { text-align: left; white-space: normal; overflow-wrap: anywhere; width: 55%; }
summary { cursor: pointer; } .quiet { color: #59636e; }
ins, del { display: inline-block; min-width: 100%; text-decoration: none; }
ins { background: #d3f6d9; } del { background: #ffdcd9; }
</style>
)";

std::string Code(const std::string& text) { return Cat("<code>", Escaped(text), "</code>"); }

std::string Entry(std::string_view term, const std::string& html) {
  return html.empty() ? "" : Cat("<dt>", term, "<dd>", html);
}

std::string Folded(const std::string& summary, const std::string& html) {
  return Cat("<details><summary>", summary, "</summary><pre>", html, "</pre></details>\n");
}

// `shown` has the step under which each module's source stands.
std::string KernelSection(const Plan& plan, const Step& step, const Choice* choice,
                          std::map<int, std::string>& shown) {
  const Variant& first = step.variants[0];
  std::string html = Cat(
      "<section id='", Escaped(step.name), "'><h3>", Escaped(step.name), "</h3><dl>",
      Entry("Ops", Code(Join(step.ops, ", "))),
      Entry("From",
            Join(step.sources, ", ", [](const std::string& name) { return Code(Quoted(name)); })),
      Entry("Lanes", Cat(LanesOf(step), " to load, ", step.epilogue_lanes, " in the epilogue")),
      Entry("Runs as", Escaped(Cat(first.launches.empty() ? "nothing" : first.description,
                                   first.candidate.empty() ? "" : ", ", first.candidate))),
      Entry("Guard", Join(ConditionsWorthShowing(first.guard), "<br>", Escaped)),
      Entry("Fallback", Escaped(FallbacksOf(step))));
  if (choice) {
    html += Entry("These inputs", !choice->variant ? "leave it empty"
                                  : choice->variant == 0
                                      ? "take the first kernel"
                                      : Cat("take the fallback, since ", Escaped(choice->reason)));
  }
  html += "</dl>";
  std::set<int> listed;
  for (const Variant& variant : step.variants) {
    for (const Launch& launch : variant.launches) {
      if (!listed.insert(launch.module).second) continue;
      const Module& module = plan.modules[launch.module];
      const std::string title =
          Cat(&variant == &first ? "Source: " : "Fallback's source: ", Code(module.name));
      const auto [entry, fresh] = shown.try_emplace(launch.module, step.name);
      html += module.source.empty()
                  ? Cat("<div class='quiet'>", title, " is hand-written, and built in</div>")
              : fresh ? Folded(title, Escaped(module.source))
                      : Cat("<div>", title, ", under <a href='#", Escaped(entry->second), "'>",
                            Escaped(entry->second), "</a></div>");
    }
  }
  return html + "</section>\n";
}

std::string PassSections(const History& history, const PassReport& report) {
  std::string html = Folded("<b>00 input</b>", Escaped(history.texts[0].second));
  for (size_t i = 1; i < history.texts.size(); ++i) {
    const std::vector<std::string> lines =
        Diff(history.texts[i - 1].second, history.texts[i].second);
    const auto count = [&](char sign) {
      return std::ranges::count(lines, sign, [](const std::string& line) { return line[0]; });
    };
    const std::string title = absl::StrFormat("%02d %s", i, history.texts[i].first),
                      time = absl::StrFormat("%.2f ms", report.milliseconds[i - 1].second);
    const auto mark = [](const std::string& line) {
      const std::string tag = line[0] == '+' ? "ins" : "del";
      return line[0] == '+' || line[0] == '-' ? Cat("<", tag, ">", Escaped(line), "</", tag, ">")
                                              : Escaped(line);
    };
    html +=
        lines.empty()
            ? Cat("<div class='quiet'>", title, ": no change, ", time, "</div>\n")
            : Folded(Cat("<b>", title, "</b>: −", count('-'), " +", count('+'), " lines, ", time),
                     Join(lines, "\n", mark));
  }
  return html + Folded("<b>The result</b>", Escaped(history.texts.back().second));
}

}  // namespace

std::string Page(const std::string& model, const Compiled& compiled, const History& history,
                 const std::vector<Choice>& choices, const Bindings& sizes) {
  const Plan& plan = compiled.plan;
  const std::string title = Escaped(Cat(model, " for ", ArchName(plan)));
  const std::vector<Reason> reasons = ReasonsOf(plan, choices);
  std::string html =
      Cat(kHead, "<title>", title, "</title>\n<nav><b>", title,
          "</b><a href='#summary'>Summary</a><a href='#graphs'>Graphs</a><a "
          "href='#refusals'>Refusals</a>",
          "<a href='#passes'>Passes</a><a href='#kernels'>Kernels</a></nav>\n",
          "<h2 id='summary'>Summary</h2>", Summary(history.last, plan, reasons, sizes),
          "<h2 id='graphs'>Graphs</h2><div class='pair'><div><h3>Before: ",
          Counted(CountOps(history.first), "op"), "</h3><div class='pane'>",
          ToSvg(DiagramOfOps(history.first)),
          "</div></div><div><h3>After: ", Counted(plan.steps.size(), "kernel"),
          " <span class='quiet'>(click one)</span></h3><div class='pane'>",
          ToSvg(DiagramOfKernels(history.last, plan)),
          "</div></div></div>\n<h2 id='refusals'>Refusals</h2>");
  for (const Reason& reason : reasons) {
    html += Cat("<p id='refusal", &reason - reasons.data(), "'><b>", Escaped(reason.rule), "</b> ",
                Join(reason.nodes, ", ", Code), "<br>", Escaped(reason.reason), "\n");
  }
  if (reasons.empty()) html += "<p class='quiet'>None.";
  if (const auto requirements = ConditionsWorthShowing(plan.requirements); !requirements.empty())
    html += Folded(Cat("Each call must meet ", Counted(requirements.size(), "requirement")),
                   Escaped(Join(requirements, "\n")));
  html += Cat("<h2 id='passes'>Passes</h2>", PassSections(history, compiled.passes),
              "<h2 id='kernels'>Kernels</h2>");
  std::map<int, std::string> shown;
  for (size_t i = 0; i < plan.steps.size(); ++i)
    html += KernelSection(plan, plan.steps[i], choices.empty() ? nullptr : &choices[i], shown);
  return html + "</html>\n";
}

std::string PageOfParts(const std::string& model, const std::string& refusal,
                        const OnnxPartition& partition) {
  const std::string title = Escaped(Cat(model, " does not compile whole"));
  std::string html =
      Cat(kHead, "<title>", title, "</title>\n<nav><b>", title,
          "</b><a href='#reasons'>Reasons</a><a href='#graph'>Graph</a><a href='#host'>Host</a>",
          "<a href='#parts'>Parts</a></nav>\n<h2 id='reasons'>Reasons</h2><pre class='wrapped'>",
          Escaped(refusal), "</pre>\n<h2 id='graph'>Graph</h2><div class='pane'>",
          ToSvg(DiagramOfParts(partition)), "</div>\n<h2 id='host'>Left to the host</h2>");
  for (const std::string& line : partition.left) html += Cat("<p>", Code(line), "\n");
  html += "<h2 id='parts'>The parts that would compile</h2>";
  if (partition.parts.empty()) html += "<p class='quiet'>None.";
  for (size_t i = 0; i < partition.parts.size(); ++i) {
    const OnnxPart& part = partition.parts[i];
    html +=
        Cat("<section id='", PartName(i), "'><h3>", PartName(i), "</h3><dl>",
            Entry("Holds", Escaped(CountOperators(part.operators, SIZE_MAX))),
            Entry("Flags", Code(FlagsOf({.from = part.from, .to = part.to}))), "</dl></section>\n");
  }
  return html + "</html>\n";
}

}  // namespace detfuse
