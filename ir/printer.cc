#include <charconv>
#include <cmath>
#include <cstring>

#include "ir/lexer.h"
#include "ir/text.h"

namespace detfuse {
namespace {

constexpr int kMaxPrintedElements = 32, kMaxUniformElements = 4096;

// The shortest text that reads back as the same value.
template <class T>
std::string PrintValue(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value ? "true" : "false";
  } else if constexpr (std::is_same_v<T, Ints> || std::is_same_v<T, Shape>) {
    return Bracketed(value);
  } else if constexpr (std::is_same_v<T, Numbers>) {
    return Cat("[", Join(value, ",", PrintValue<float>), "]");
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string> ||
                       std::is_same_v<T, Dim>) {
    return Cat(value);
  } else {
    const auto number = static_cast<float>(value);
    char text[32];
    return std::isnan(number) ? "nan"
                              : std::string(text, std::to_chars(text, std::end(text), number).ptr);
  }
}

// Named nodes keep their names where they can; the others are numbered.
NodeMap<std::string> ChooseNames(const Graph& graph) {
  NodeMap<std::string> names;
  absl::flat_hash_set<std::string> taken;
  for (const Node& node : graph.nodes) {
    if (!node.name.empty() && taken.insert(node.name).second) names[&node] = node.name;
  }
  int number = 0;
  for (const Node& node : graph.nodes) {
    for (std::string& name = names[&node]; name.empty(); ++number) {
      if (!taken.contains(Cat(number))) name = Cat(number);
    }
  }
  return names;
}

// Whether it has one value throughout.
bool IsUniform(const Tensor& tensor) {
  const int size = SizeOf(tensor.dtype);
  const auto [begin, end] = tensor.span();
  const std::byte* first = tensor.data + begin;
  return end > begin && std::memcmp(first, first + size, end - begin - size) == 0;
}

std::string PrintElements(const Tensor& tensor) {
  std::vector<std::string> elements;
  VisitDType(tensor.dtype, [&]<class T>(T) {
    ForEachIndex(tensor.shape, [&](const Ints& index) {
      using Printed = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
      elements.push_back(PrintValue<Printed>(tensor.at<T>(index)));
    });
  });
  return elements.size() == 1 ? elements[0] : Cat("[", Join(elements, ", "), "]");
}

// Closes the stage that is `open`, and opens the `next`. Either may be null.
std::string PrintBetween(const Stage* open, const Stage* next) {
  if (!next) return open ? "  }\n" : "";
  const bool chosen = next->load_lanes != 0 || next->epilogue_lanes != 0;
  return Cat(!open           ? "  group "
             : next->chained ? "  } then "
                             : "  }\n  group ",
             next->family,
             chosen ? Cat(" lanes(", next->load_lanes, ", ", next->epilogue_lanes, ")") : "",
             " {\n");
}

}  // namespace

void NameNodes(Graph& graph) {
  absl::flat_hash_map<std::string, int> taken;
  std::vector<std::pair<Node*, std::string>> unnamed;
  // Dead nodes choose last, so that their going renames no other.
  NodeSet live;
  WalkBack(ListOf(graph.outputs, [](const Output& it) -> const Node* { return it.value; }),
           [&](const Node* node) { return live.insert(node).second; });
  std::vector<Node*> order = ListOf(graph.nodes, [](Node& node) { return &node; });
  std::ranges::stable_partition(
      order, [&](const Node* node) { return node->is(OpKind::kInput) || live.contains(node); });
  for (Node* node : order) {
    if (!node->name.empty() && taken.try_emplace(node->name, 0).second) continue;
    const std::string& label = NearestLabel(*node);
    unnamed.emplace_back(node, Cat(label, label.empty() ? "" : ".", node->op->name));
  }
  for (const auto& [node, stem] : unnamed) {
    for (node->name = stem; !taken.try_emplace(node->name, 0).second;)
      node->name = Cat(stem, ".", ++taken[stem]);
  }
}

std::string Print(const Attribute& value) {
  return std::visit([](const auto& held) { return PrintValue(held); }, value);
}

std::string PrintAttributes(const Node& node) {
  std::vector<std::string> parts;
  for (const AttributeDef& def : node.op->attributes) {
    const Attribute& value = node.attributes.at(def.name);
    if (value != def.value) parts.push_back(Cat(def.name, "=", Print(value)));
  }
  return parts.empty() ? "" : Cat(" {", Join(parts, ", "), "}");
}

std::string Print(const Graph& graph, WeightFile& weights) {
  const NodeMap<std::string> names = ChooseNames(graph);
  const auto use = [&](const Node* node) { return Cat("%", PrintName(names.at(node))); };
  std::vector<std::string> inputs;
  std::string body;
  for (const auto& [symbol, value] : graph.definitions)
    body += Cat("  let ", symbol, " = ", value, "\n");
  bool stores_weights = false;
  const Stage* open = nullptr;
  for (const Node& node : graph.nodes) {
    if (node.is(OpKind::kInput)) {
      inputs.push_back(Cat(use(&node), ": ", node.type));
      continue;
    }
    if (node.stage.get() != open) body += PrintBetween(open, node.stage.get());
    open = node.stage.get();
    body += Cat(open ? "    " : "  ", use(&node), " = ");
    if (!node.is(OpKind::kConstant)) {
      body += Cat(node.op->name, "(", Join(node.operands, ", ", use), ")", PrintAttributes(node));
    } else if (node.value.size() <= kMaxPrintedElements) {
      body += Cat("constant ", PrintElements(node.value));
    } else if (node.value.size() <= kMaxUniformElements && IsUniform(node.value)) {
      body += Cat("constant ", PrintElements({node.value.dtype, {}, {}, node.value.data}));
    } else {
      body += Cat("weight ", Quoted(weights.Add(node.value, names.at(&node))));
      stores_weights = true;
    }
    body +=
        Cat(" : ", node.type, node.source.empty() ? "" : Cat(" from ", Quoted(node.source)), "\n");
  }
  const std::string outputs = Join(graph.outputs, ", ", [&](const Output& output) {
    const bool renamed = output.name != names.at(output.value);
    return Cat(use(output.value), renamed ? Cat(" as ", Quoted(output.name)) : "");
  });
  return Cat("dfir ", kTextVersion, "\n",
             stores_weights ? Cat("weights ", Quoted(weights.path()), "\n") : "", "graph @",
             PrintName(graph.name), "(", Join(inputs, ", "), ")",
             graph.excess_precision ? " excess_precision" : "", " {\n", body,
             PrintBetween(open, nullptr), "  return ", outputs, "\n}\n");
}

}  // namespace detfuse
