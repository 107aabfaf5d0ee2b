#include "ir/verifier.h"

#include <algorithm>
#include <bit>

namespace detfuse {
namespace {

using enum Condition::Relation;

Status CheckSignature(const Node& node) {
  const OpDef& op = *node.op;
  const int count = node.operands.size();
  const auto& [names, least, most] = op.operands;
  if (count < least || count > most) {
    return InvalidArgumentError("it has ", count, " operands but takes ", least,
                                most == least       ? ""
                                : most == kAnyCount ? " or more"
                                                    : Cat(" to ", most));
  }
  for (const auto& [name, value] : node.attributes) {
    const auto def = std::ranges::find(op.attributes, name, &AttributeDef::name);
    if (def == op.attributes.end())
      return InvalidArgumentError("there is no attribute ", Quoted(name));
    if (value.index() != def->value.index())
      return InvalidArgumentError(name, " has the wrong type");
    const auto* word = std::get_if<std::string>(&value);
    if (word && !Contains(def->words, *word)) {
      return InvalidArgumentError(name, " is ", Quoted(*word), " but must be one of ",
                                  Join(def->words, ", "));
    }
  }
  if (node.attributes.size() != op.attributes.size())
    return InvalidArgumentError("an attribute is missing");
  if (count == 0 || op.takes == Takes::kAny) return {};
  const DType natural = op.result.value_or(node.data().type.dtype);
  const bool exact = op.result || node.keeps_type();
  if (exact ? node.type.dtype == natural : IsFloat(node.type.dtype) == IsFloat(natural)) return {};
  return InvalidArgumentError("it cannot turn ", node.data().type.dtype, " into ", node.type.dtype);
}

StatusOr<Shape> CheckNode(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckSignature(node));
  Shape shape = node.type.shape;
  if (node.is(OpKind::kInput)) {
    for (const Dim& extent : shape) {
      if (!extent.constant() && !extent.symbol()) {
        return InvalidArgumentError("extent ", extent, " must be a number or one symbol");
      }
    }
  } else if (node.is(OpKind::kConstant)) {
    if (node.value.dtype != node.type.dtype)
      return InvalidArgumentError("its elements are ", node.value.dtype);
    shape = ToShape(node.value.shape);
  } else {
    ASSIGN_OR_RETURN(shape, node.op->shape(node, valid));
  }
  if (node.counts() && (shape.empty() || !shape[0].symbol()))
    return InvalidArgumentError("its count must be a new symbol");
  if (node.type.layout != Layout::kRowMajor && shape.size() != 4) {
    return InvalidArgumentError(node.type.layout, " needs rank 4");
  }
  RETURN_IF_ERROR(CheckShapeLimits(shape, valid));
  return shape;
}

StatusOr<Shape> InferShape(const Node& node, Decision& valid) {
  StatusOr<Shape> shape = CheckNode(node, valid);
  if (shape.ok()) return shape;
  return Annotate(valid ? shape.status() : valid.status(), ToString(node));
}

Status CheckNames(const std::vector<Port>& ports, std::string_view role) {
  absl::flat_hash_set<std::string> names;
  for (const Port& port : ports) {
    if (port.name.empty()) return InvalidArgumentError("an ", role, " has no name");
    if (!names.insert(port.name).second)
      return InvalidArgumentError("two ", role, "s are ", Quoted(port.name));
  }
  return {};
}

Status CheckStages(const Graph& graph, const Node*& at) {
  absl::flat_hash_set<const Stage*> seen;
  for (const Nodes& nodes : graph.Stages()) {
    const Node& first = *(at = nodes[0]);
    if (!seen.insert(first.stage.get()).second)
      return InvalidArgumentError(first, ": its group is split");
    int anchors = 0;
    for (const Node* node : nodes) {
      if (node->counts() && nodes.size() > 1)
        return InvalidArgumentError(*(at = node), ": it must be alone in its group");
      if (!node->elementwise() && !(node->is(OpKind::kAnchor) && ++anchors == 1)) {
        at = node;
        return InvalidArgumentError(*node,
                                    ": a group holds one anchor, pointwise ops and samplers");
      }
    }
    for (const int lanes : {first.stage->load_lanes, first.stage->epilogue_lanes}) {
      if (lanes < 0 || lanes > kWholeRegister || std::popcount<unsigned>(lanes) > 1) {
        return InvalidArgumentError(first, ": its group has ", lanes,
                                    " lanes, not 1, 2, 4, 8 or 16");
      }
    }
  }
  return {};
}

// Adds the inputs' symbols and the defined ones to `symbols`.
StatusOr<std::vector<Condition>> CheckDefinitions(const Graph& graph,
                                                  std::set<std::string>& symbols) {
  for (const Port& port : graph.InputPorts()) symbols.merge(SymbolsOf(port.type.shape));
  std::vector<Condition> conditions;
  for (const auto& [name, value] : graph.definitions) {
    for (const std::string& used : SymbolsOf({value})) {
      if (!symbols.contains(used))
        return InvalidArgumentError("the definition of ", name, ": no input has the extent ", used);
    }
    if (!symbols.insert(name).second) return InvalidArgumentError(name, " is defined twice");
    const std::string& subject = name;
    conditions.insert(conditions.end(), {{subject, Dim::Symbol(name), kEquals, value},
                                         {subject, Dim::Symbol(name), kAtLeast, 0}});
  }
  return conditions;
}

// Of all that `Verify` looks at in a node.
size_t HashOf(const Node& node) {
  const auto of_value = [](const Node& it) {
    return absl::HashOf(it.op, it.type.dtype, it.type.shape, it.type.layout, it.value.dtype,
                        it.value.shape, it.value.data);
  };
  size_t hash = of_value(node);
  for (const auto& attribute : node.attributes) {
    hash = std::visit([&](const auto& it) { return absl::HashOf(hash, it); }, attribute.second);
    hash = absl::HashOf(hash, attribute.first, attribute.second.index());
  }
  for (const Node* operand : node.operands) hash = absl::HashOf(hash, of_value(*operand));
  return hash;
}

// With `passed`, it gives only some of the conditions.
StatusOr<std::vector<Condition>> CheckGraph(const Graph& graph, const Node*& at,
                                            absl::flat_hash_set<size_t>* passed) {
  absl::flat_hash_set<std::tuple<Dim, Condition::Relation, Dim>> known;
  NodeSet defined;
  defined.reserve(graph.nodes.size());
  std::set<std::string> symbols;
  ASSIGN_OR_RETURN(std::vector<Condition> conditions, CheckDefinitions(graph, symbols));
  bool past_inputs = false;
  for (const Node& node : graph.nodes) {
    at = &node;
    if (node.is(OpKind::kInput) && past_inputs)
      return InvalidArgumentError(node, " follows another op");
    past_inputs = !node.is(OpKind::kInput);
    for (const Node* operand : node.operands) {
      if (!defined.contains(operand))
        return InvalidArgumentError(node, ": an operand is not defined before it");
    }
    defined.insert(&node);
    std::set<std::string> used = AttributeSymbols(node);
    if (node.is(OpKind::kInput) || node.is(OpKind::kOpaque)) {
      for (const Dim& extent : node.type.shape)
        extent.CollectSymbols(extent.symbol() ? symbols : used);
    }
    std::vector<Condition> open;
    if (const size_t hash = passed ? HashOf(node) : 0; !passed || !passed->contains(hash)) {
      ASSIGN_OR_RETURN(open, Verify(node));
      if (passed) passed->insert(hash);
    }
    if (node.counts() && !symbols.insert(CountOf(node).symbol).second)
      return InvalidArgumentError(node, ": its count, ", node.type.shape[0], ", is no new symbol");
    if (node.counts() && SymbolsOf({CountOf(node).bound}).contains(CountOf(node).symbol))
      return InvalidArgumentError(node, ": its bound holds its own count");
    for (const std::string& symbol : used) {
      if (!symbols.contains(symbol))
        return InvalidArgumentError(node, ": no input has the extent ", symbol);
    }
    if (passed) continue;
    for (const Dim& extent : node.type.shape) {  // Only what is used as an extent has their limit.
      if (extent.symbol() && Contains(graph.definitions, *extent.symbol(), &Definition::symbol))
        open.push_back({"an extent", extent, kAtMost, kMaxExtent});
    }
    for (Condition& condition : open) {
      if (!known.emplace(condition.value, condition.relation, condition.bound).second) continue;
      condition.subject = Cat(node, ": ", condition.subject);
      conditions.push_back(std::move(condition));
    }
  }
  RETURN_IF_ERROR(CheckStages(graph, at));
  at = nullptr;
  if (graph.outputs.empty()) return InvalidArgumentError("the graph has no outputs");
  for (const auto& [name, value] : graph.outputs) {
    if (!defined.contains(value))
      return InvalidArgumentError("output ", Quoted(name), " is not defined");
  }
  RETURN_IF_ERROR(CheckNames(graph.InputPorts(), "input"));
  RETURN_IF_ERROR(CheckNames(graph.OutputPorts(), "output"));
  return conditions;
}

}  // namespace

Status CheckShapeLimits(const Shape& shape, Decision& valid) {
  constexpr int64_t kMaxTerms = 256, kMaxProductTerms = 1 << 18;
  if (shape.size() > kMaxRank) {
    return InvalidArgumentError("rank ", shape.size(), " is past the limit of ", kMaxRank);
  }
  int64_t product_terms = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t terms = shape[axis].Complexity();
    product_terms = SaturatingMul(product_terms, terms + 1);
    if (terms > kMaxTerms || product_terms > kMaxProductTerms) {
      return InvalidArgumentError(
          "its symbolic shape is too complex; give the inputs fixed shapes, or cut the model "
          "before it");
    }
    if (shape[axis].symbol()) continue;  // An input's extent, which a call checks.
    if (shape[axis].constant().value_or(0) < 0)
      return InvalidArgumentError("axis ", axis, " is negative");
    valid.Require({Cat("axis ", axis), shape[axis], kAtMost, kMaxExtent});
    RETURN_IF_ERROR(valid.status());
  }
  valid.Require({"the number of elements", Product(shape), kAtMost, kMaxElements});
  return valid.status();
}

Status CheckNodeCount(size_t count) {
  constexpr size_t kMaxNodes = 250'000;
  if (count <= kMaxNodes) return {};
  return InvalidArgumentError("the model is past the limit of ", kMaxNodes, " nodes");
}

std::vector<Count> TakeCounts(const Graph& graph, std::vector<Condition>& conditions) {
  std::vector<Count> counts = graph.Counts();
  if (counts.empty()) return counts;
  const Intervals ranges = RangesOf(counts, {});
  std::erase_if(conditions, [&](const Condition& condition) {
    const std::set<std::string> symbols = SymbolsOf({condition.value, condition.bound});
    const auto last = std::find_if(counts.rbegin(), counts.rend(), [&](const Count& count) {
      return symbols.contains(count.symbol);
    });
    if (last != counts.rend() && condition.Decide({}, ranges) != true)
      last->requirements.push_back(condition);
    return last != counts.rend();
  });
  return counts;
}

Status CheckNoOpaque(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (node.is(OpKind::kOpaque))
      return InvalidArgumentError(
          node, ": only the host can compute it; cut the graph before or after it");
  }
  return {};
}

StatusOr<Shape> InferShape(const Node& node) {
  Decision valid = Decision::Yes();
  return InferShape(node, valid);
}

StatusOr<std::vector<Condition>> Verify(const Node& node) {
  Decision valid = Decision::Yes();
  ASSIGN_OR_RETURN(const Shape shape, InferShape(node, valid));
  if (shape == node.type.shape) return valid.guard();
  return InvalidArgumentError(node, ": its shape is ", Bracketed(shape), ", not ",
                              Bracketed(node.type.shape));
}

StatusOr<std::vector<Condition>> Verify(const Graph& graph, const Node** culprit) {
  const Node* unwanted = nullptr;
  return CheckGraph(graph, culprit ? *culprit : unwanted, nullptr);
}

Status Reverifier::Verify(const Graph& graph) {
  const Node* unwanted = nullptr;
  return CheckGraph(graph, unwanted, &passed_).status();
}

}  // namespace detfuse
