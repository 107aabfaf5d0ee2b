// The edits that keep the ops: smaller shapes, and plainer attributes and values.
#include <cmath>
#include <span>

#include "tools/debug/edits.h"

namespace detfuse {
namespace {

// The elements of a constant or an input, if they are known.
template <class SomeCase, class SomeNode>
auto* ElementsOf(SomeCase& subject, SomeNode& node) {
  return node.is(OpKind::kConstant)                  ? &node.value
         : node.is(OpKind::kInput) && subject.inputs ? &subject.inputs->at(node.name)
                                                     : nullptr;
}

// A leaf's extents, with -1 for an unknown one. An op has none.
Ints ExtentsOf(const Case& subject, const Node& node) {
  if (const Tensor* elements = ElementsOf(subject, node)) return elements->shape;
  if (!node.is(OpKind::kInput)) return {};
  return ListOf(node.type.shape, [](const Dim& extent) { return extent.constant().value_or(-1); });
}

// Cuts axes of extent `from` down to `to`, keeping their starts or their ends.
struct Crop {
  int64_t from, to;
  bool keeps_end;
  // With a name, only that leaf's axis or, if that is a symbol, the symbol's. Else every such axis.
  std::string name = {};
  int axis = 0;
  bool attributes = true;  // Whether extents in attributes follow.

  Status operator()(Case& subject) const {
    std::optional<std::string> symbol;
    for (const Node& node : subject.model.nodes) {
      if (node.name == name) symbol = node.type.shape[axis].symbol();
    }
    for (Node& node : subject.model.nodes) {
      const Ints extents = ExtentsOf(subject, node);
      for (int i = 0; i < std::ssize(extents); ++i) {
        const bool chosen = name.empty() || (node.name == name && i == axis) ||
                            (symbol && node.type.shape[i].symbol() == symbol);
        if (chosen && extents[i] == from) RETURN_IF_ERROR(Cut(subject, node, i));
      }
      if (attributes) Follow(node.attributes);
    }
    return {};
  }

  Status Cut(Case& subject, Node& leaf, int along) const {
    if (leaf.type.shape[along].constant()) leaf.type.shape[along] = to;
    Tensor* elements = ElementsOf(subject, leaf);
    if (elements == nullptr) return {};
    Tensor part = *elements;
    part.shape[along] = to;
    if (keeps_end) part.data += (from - to) * part.strides[along] * SizeOf(part.dtype);
    ASSIGN_OR_RETURN(*elements, Convert(part, part.dtype));
    return {};
  }

  void Follow(Attributes& all) const {
    ForEachExtent(all, [&](Dim& extent) { extent = extent == from ? to : extent; });
    if (all.contains(attr::kGroups.name) && all.get(attr::kGroups) == from)
      all.Set(attr::kGroups, to);
  }
};

void AddCrops(Edits& edits, Crop crop) {
  int64_t last = 0;
  for (const int64_t to : {int64_t{1}, crop.from / 4, crop.from / 2, crop.from - 1}) {
    constexpr int64_t kLongestToTrim = 12;
    if (to <= last || to >= crop.from || (to == crop.from - 1 && to > kLongestToTrim)) continue;
    crop.to = last = to;
    for (const bool keeps_end : {false, true}) {
      crop.keeps_end = keeps_end;
      if (!keeps_end || to == crop.from / 2) edits.emplace_back(crop);
    }
  }
}

Edit SetAttribute(const Node& node, const std::string& key, const Attribute& value) {
  return [name = node.name, key, value](Case& subject) {
    NodeNamed(subject.model, name).attributes[key] = value;
    return OkStatus();
  };
}

Edit MapElements(const Node& leaf, float (*plainer)(float)) {
  return [name = leaf.name, plainer](Case& subject) -> Status {
    Tensor& elements = *ElementsOf(subject, NodeNamed(subject.model, name));
    ASSIGN_OR_RETURN(const Tensor wide, Copy(elements, DType::kF32));
    for (float& x : std::span(wide.as<float>(), wide.size())) x = plainer(x);
    ASSIGN_OR_RETURN(elements, Convert(wide, elements.dtype));
    return {};
  };
}

}  // namespace

Edits ShapeEdits(const Case& subject) {
  Edits edits, single;
  std::set<int64_t, std::greater<>> values;
  for (const Node& node : subject.model.nodes) {
    const Ints extents = ExtentsOf(subject, node);
    values.insert(extents.begin(), extents.end());
    for (int axis = 0; axis < std::ssize(extents); ++axis)
      AddCrops(single,
               {.from = extents[axis], .name = node.name, .axis = axis, .attributes = false});
  }
  for (const int64_t from : values) AddCrops(edits, {from});
  std::ranges::move(single, std::back_inserter(edits));
  return edits;
}

Edits AttributeEdits(const Case& subject) {
  Edits edits;
  for (const Node& node : subject.model.nodes) {
    for (const AttributeDef& def : node.op->attributes) {
      const Attribute& value = node.attributes.at(def.name);
      if (value == def.value) continue;
      edits.push_back(SetAttribute(node, def.name, def.value));
      if (def.name != attr::kSize.name && def.name != attr::kKernel.name) continue;
      for (const int axis : {0, 1}) {
        Ints smaller = std::get<Ints>(value);
        smaller[axis] /= 2;
        if (smaller[axis] > 0) edits.push_back(SetAttribute(node, def.name, smaller));
      }
    }
  }
  return edits;
}

Edits ValueEdits(const Case& subject) {
  Edits edits;
  for (const Node& node : subject.model.nodes) {
    const Tensor* elements = ElementsOf(subject, node);
    if (elements == nullptr) continue;
    const Numbers values = ToVector<float>(*elements).value_or(Numbers());
    // From the plainest on, and no further than what the values are already.
    for (float (*plainer)(float) : {+[](float) { return 0.0f; }, +[](float) { return 1.0f; },
                                    +[](float x) { return std::round(x * 2) / 2 + 0.0f; },
                                    +[](float x) { return std::round(x * 16) / 16 + 0.0f; }}) {
      if (std::ranges::all_of(values,
                              [&](float x) { return std::isnan(plainer(x)) || plainer(x) == x; }))
        break;
      edits.push_back(MapElements(node, plainer));
    }
  }
  return edits;
}

}  // namespace detfuse
