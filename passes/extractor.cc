#include "passes/extractor.h"

#include <ranges>

#include "ops/handles.h"
#include "ops/view_builder.h"

namespace detfuse {

Extractor::Extractor(const Graph& whole, Substitution solved, Bindings pins)
    : definitions_(whole.definitions), solved_(std::move(solved)), pins_(std::move(pins)) {
  graph.name = whole.name;
  graph.excess_precision = whole.excess_precision;
}

Shape Extractor::Declare(const std::string& input, const Shape& outer) {
  Shape shape;
  for (Dim extent : outer) {
    extent = Solve(extent);
    if (!extent.constant() && !declared_.contains(Cat(extent))) {
      const std::string name =
          FreshSymbol(extent.symbol().value_or(Cat(input, "_", shape.size())), symbols_);
      declared_[Cat(extent)] = pins_.contains(name) ? pins_.at(name) : Dim::Symbol(name);
      translator_.Learn(extent, declared_[Cat(extent)]);
    }
    shape.push_back(extent.constant() ? extent : declared_[Cat(extent)]);
  }
  return shape;
}

bool Extractor::IsSolvedLength(const Shape& shape, size_t axis) const {
  const Dim extent = Solve(shape[axis]);
  return (axis == 0 || shape.size() <= 2) && extent != shape[axis] && !extent.constant() &&
         !extent.symbol();
}

bool Extractor::HasSolvedLength(const Node& value) const {
  const Shape& shape = value.type.shape;
  return !shape.empty() && (IsSolvedLength(shape, 0) || IsSolvedLength(shape, shape.size() - 1));
}

Status Extractor::AddInput(const Node& value, const std::string& name, Layout layout,
                           const std::optional<Shape>& shape) {
  const Shape& outer = value.type.shape;
  std::map<size_t, Dim> lengths;
  for (size_t axis = 0; axis < outer.size(); ++axis) {
    if (const auto length = IsSolvedLength(outer, axis) ? Translate(outer[axis]) : std::nullopt)
      translator_.Learn(Solve(outer[axis]), lengths[axis] = *length);
  }
  Type type{value.type.dtype, shape ? *shape : Declare(name, outer), layout};
  symbols_.merge(SymbolsOf(type.shape));
  ASSIGN_OR_RETURN(Node * input, builder.Input(name, type));
  for (const auto& [axis, length] : lengths) type.shape[axis] = length;
  if (type.shape != input->type.shape) {
    ASSIGN_OR_RETURN(input, Reshape(builder, input, type.shape));
  }
  Learn(value, input);
  return {};
}

Shape Extractor::Solve(const Shape& outer) const {
  return ListOf(outer, [&](const Dim& extent) { return Solve(extent); });
}

void Extractor::Learn(const Node& value, Node* copy) {
  copies[&value] = copy;
  translator_.Learn(Solve(value.type.shape), copy->type.shape);
}

StatusOr<Node*> Extractor::Copy(const Node& node) {
  if (node.is(OpKind::kOpaque)) return InvalidArgumentError(node, ": only the host can compute it");
  if (const Shape unknown = Unknown(node); !unknown.empty())
    return InvalidArgumentError(node, ": the size ", unknown[0],
                                " does not follow from the inputs that it is given");
  Node copy = node;
  copy.stage = nullptr;
  // Of the ways to write an extent, that in its operands' is the one that their shapes can prove.
  ExtentTranslator near;
  for (Node*& operand : copy.operands) {
    near.Learn(Solve(operand->type.shape), copies.at(operand)->type.shape);
    operand = copies.at(operand);
  }
  if (node.counts()) copy.attributes.Set(attr::kCount, 0);
  ForEachExtent(copy.attributes, [&](Dim& extent) {
    extent = Solve(extent);
    std::optional<Dim> inner = near.Find(extent);
    if (!inner) inner = translator_.Find(extent);
    if (!inner) inner = near.Translate(extent);
    extent = inner ? *inner : *translator_.Translate(extent);
  });
  if (node.counts())
    copy.attributes.Set(attr::kCount, Dim::Symbol(FreshSymbol(CountOf(node).symbol, symbols_)));
  ASSIGN_OR_RETURN(Node * made, builder.Insert(std::move(copy)));
  Learn(node, made);
  return made;
}

Shape Extractor::Unknown(const Node& node) {
  Shape unknown;
  ForEachExtent(node.attributes, [&](const Dim& extent) {
    if (node.counts() && extent == node.type.shape[0]) return;
    if (!Translate(extent)) unknown.push_back(Solve(extent));
  });
  return unknown;
}

void Extractor::RepeatDefinitions(const Dim& outer) {
  std::set<std::string> needed = SymbolsOf({outer});
  std::vector<const Definition*> lacking;
  for (const Definition& definition : std::views::reverse(definitions_)) {
    if (!needed.contains(definition.symbol) ||
        translator_.Translate(Dim::Symbol(definition.symbol)))
      continue;
    lacking.push_back(&definition);
    Solve(definition.value).CollectSymbols(needed);
  }
  for (const Definition* definition : std::views::reverse(lacking)) {
    std::optional<Dim> value = translator_.Translate(Solve(definition->value));
    if (!value) continue;
    if (!value->constant() && !value->symbol()) {
      graph.definitions.push_back({FreshSymbol(definition->symbol, symbols_), *value});
      value = Dim::Symbol(graph.definitions.back().symbol);
    }
    translator_.Learn(Dim::Symbol(definition->symbol), *value);
  }
}

std::optional<Dim> Extractor::Translate(const Dim& outer) {
  const Dim solved = Solve(outer);
  if (auto inner = translator_.Translate(solved); inner || definitions_.empty()) return inner;
  RepeatDefinitions(solved);
  return translator_.Translate(solved);
}

}  // namespace detfuse
