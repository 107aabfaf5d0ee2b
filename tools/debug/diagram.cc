#include "tools/debug/diagram.h"

#include "absl/strings/str_replace.h"
#include "ops/handles.h"
#include "runtime/explanation.h"
#include "tools/json.h"

namespace detfuse {
namespace {

// As valid UTF-8 with no control characters, and at most `limit` bytes of its end.
std::string Shown(const std::string& name, size_t limit = 40) {
  std::string text = Json::parse(Json(name).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, '?');
  if (text.size() <= limit) return text;
  size_t first = text.size() - limit + 1;
  while ((text[first] & 0xc0) == 0x80) ++first;
  return "…" + text.substr(first);
}

Box BoxOfPort(const std::string& name, const Type& type, std::set<int> sources) {
  const std::string text = Cat(type), cut = text.size() <= 40 ? text : text.substr(0, 39) + "…";
  return {Box::kPort, {Shown(name), cut}, Cat(Quoted(name), ": ", text), "", std::move(sources)};
}

// Adds the boxes of a graph's ports around those that `box_of` gives its nodes. A node with none
// passes on the boxes that it reads.
template <class BoxOf>
Diagram Connect(const Graph& graph, const BoxOf& box_of) {
  Diagram diagram;
  NodeMap<std::set<int>> makers;
  int position = 0;
  for (const Node& node : graph.nodes) {
    std::set<int> read;
    for (const Node* operand : node.operands)
      read.insert(makers[operand].begin(), makers[operand].end());
    if (node.is(OpKind::kInput)) diagram.push_back(BoxOfPort(node.name, node.type, {}));
    if (const bool drawn = box_of(node, position++, diagram); drawn || node.is(OpKind::kInput)) {
      const int last = diagram.size() - 1;
      read.erase(last);
      diagram.back().sources.merge(read);
      read = {last};
    }
    makers[&node] = std::move(read);
  }
  for (const auto& [name, value] : graph.outputs)
    diagram.push_back(BoxOfPort(name, value->type, makers[value]));
  return diagram;
}

Box BoxOfStep(const Step& step, const Node& lead) {
  constexpr size_t kLongestLine = 32;
  const bool simple = step.kind == "pointwise";
  Box box{step.kind == "layout" ? Box::kMove
          : simple              ? Box::kPointwise
                                : Box::kAnchor,
          {step.name, ""},
          Cat(Join(step.sources, ", ", Quoted), "\n", lead.type),
          step.name};
  for (const std::string& op : step.ops) {
    if (!box.lines.back().empty()) box.lines.back() += ", ";
    if (box.lines.back().size() + op.size() > kLongestLine) box.lines.emplace_back();
    box.lines.back() += op;
  }
  box.lines.push_back(Cat("lanes ", LanesOf(step), "/", step.epilogue_lanes,
                          step.variants.size() > 1 ? ", guarded" : ""));
  if (!step.sources.empty()) box.lines.push_back(Shown(step.sources[0], kLongestLine));
  return box;
}

Box BoxOfGap(const OnnxGap& gap) {
  constexpr size_t kShown = 6;
  Box box{gap.refused.empty() ? Box::kMove : Box::kRefused,
          {"the host", CountOperators(gap.operators, 2)},
          CountOperators(gap.operators, SIZE_MAX),
          "host"};
  for (const std::string& op : gap.refused) {
    if (box.lines.size() < kShown) box.lines.push_back(Cat("must run ", Shown(op)));
  }
  if (box.lines.size() < gap.refused.size() + 2) box.lines.emplace_back("and others");
  return box;
}

}  // namespace

std::string CountOperators(const std::map<std::string, int>& operators, size_t shown) {
  std::vector<std::pair<std::string, int>> counts(operators.begin(), operators.end());
  std::ranges::stable_sort(counts, std::greater(), &std::pair<std::string, int>::second);
  int total = 0;
  for (const auto& [op, count] : counts) total += count;
  counts.resize(std::min(counts.size(), shown));
  const auto print = [](const auto& count) { return Cat(count.second, " ", Shown(count.first)); };
  return Cat(total, total == 1 ? " node: " : " nodes: ", Join(counts, ", ", print),
             operators.size() > shown ? ", ..." : "");
}

Diagram DiagramOfParts(const OnnxPartition& partition) {
  using Names = std::vector<std::string>;
  Diagram diagram;
  std::map<std::string, int> makers;
  const auto add = [&](Box box, const Names& reads, const Names& makes) {
    for (const std::string& name : reads) {
      if (makers.contains(name)) box.sources.insert(makers.at(name));
    }
    for (const std::string& name : makes) makers[name] = diagram.size();
    diagram.push_back(std::move(box));
  };
  const auto port = [](const std::string& name) {
    return Box{Box::kPort, {Shown(name)}, Quoted(name)};
  };
  for (const std::string& name : partition.inputs) add(port(name), {}, {name});
  for (size_t i = 0; i < partition.gaps.size(); ++i) {
    const OnnxGap& gap = partition.gaps[i];
    if (!gap.operators.empty()) add(BoxOfGap(gap), gap.reads, gap.makes);
    if (i == partition.parts.size()) break;
    const OnnxPart& part = partition.parts[i];
    add({Box::kAnchor,
         {PartName(i), CountOperators(part.operators, 3)},
         CountOperators(part.operators, SIZE_MAX),
         PartName(i)},
        part.from, part.to);
  }
  for (const std::string& name : partition.outputs) add(port(name), {name}, {});
  return diagram;
}

Diagram DiagramOfOps(const Graph& graph) {
  return Connect(graph, [](const Node& node, int, Diagram& diagram) {
    if (node.leaf()) return false;
    const bool heavy =
        node.is(OpKind::kAnchor) || (node.is(OpKind::kComposite) && !node.has(kActivates));
    Box& box = diagram.emplace_back(Box{heavy                    ? Box::kAnchor
                                        : node.is(OpKind::kView) ? Box::kMove
                                                                 : Box::kPointwise,
                                        {node.op->name},
                                        Cat(node, "\n", node.type)});
    if (!LabelOf(node).empty()) box.lines.push_back(Shown(LabelOf(node), 32));
    return true;
  });
}

Diagram DiagramOfKernels(const Graph& fused, const Plan& plan) {
  std::map<int, const Step*> steps;
  for (const Step& step : plan.steps) {
    for (const Step::Computed& computed : step.computes) steps[computed.node] = &step;
  }
  return Connect(fused, [&](const Node& node, int position, Diagram& diagram) {
    const auto found = steps.find(position);
    if (node.is(op::kConcat)) diagram.push_back({Box::kMove, {"concat", "no kernel"}, Cat(node)});
    if (found == steps.end()) return node.is(op::kConcat);
    if (found->second->computes[0].node == position)
      diagram.push_back(BoxOfStep(*found->second, node));
    return true;
  });
}

std::string ToDot(const Diagram& diagram) {
  const auto escaped = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}});
  };
  std::string text =
      "digraph detfuse {\n  node [shape=box, style=\"filled,rounded\", fontname=monospace];\n";
  for (size_t i = 0; i < diagram.size(); ++i) {
    const Box& box = diagram[i];
    text += Cat("  n", i, " [label=\"", Join(box.lines, "\\n", escaped), "\", fillcolor=\"",
                NameIn(kFills, box.look), "\"];\n");
    for (const int source : box.sources) text += Cat("  n", source, " -> n", i, ";\n");
  }
  return text + "}\n";
}

std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(
      {text.data(), text.size()},
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace detfuse
