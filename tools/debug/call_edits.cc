// The edits to how a model is called: its symbols, strides and names.

#include "frontend/options.h"
#include "tools/debug/edits.h"

namespace detfuse {
namespace {

Status FixSymbols(Case& subject) {
  LoadOptions options;
  for (const auto& [name, tensor] : subject.inputs.value_or(NamedTensors()))
    options.shapes[name] = ToShape(tensor.shape);
  return ApplyLoadOptions(subject.model, options);
}

// Without gaps, and with the axes in the same order.
Ints Compact(const Ints& strides, const Ints& shape) {
  Ints order = AllAxes(shape.size()), compact(shape.size());
  std::ranges::reverse(order);
  std::ranges::stable_sort(order, {}, [&](int64_t axis) { return std::abs(strides[axis]); });
  for (int64_t step = 1; const int64_t axis : order)
    compact[axis] = std::exchange(step, step * shape[axis]);
  return compact;
}

}  // namespace

Edits CallEdits(const Case& subject) {
  Edits edits = {FixSymbols};
  for (const auto& [key, placement] : subject.flags.strides) {
    const auto set = [&, name = key](const std::optional<Placement>& plainer) {
      edits.emplace_back([=](Case& edited) {
        if (plainer) edited.flags.strides[name] = *plainer;
        if (!plainer) edited.flags.strides.erase(name);
        return OkStatus();
      });
    };
    set(std::nullopt);
    set(Placement{placement.strides});
    if (subject.inputs && subject.inputs->contains(key) &&
        subject.inputs->at(key).shape.size() == placement.strides.size())
      set(Placement{Compact(placement.strides, subject.inputs->at(key).shape), placement.offset});
  }
  return edits;
}

Status Anonymize(Case& subject) {
  subject.model.name = "reduced";
  subject.model.sources.clear();
  std::map<std::string, std::string> ports;
  for (Node& node : subject.model.nodes) {
    node.source.clear();
    const std::string old = std::exchange(node.name, "");
    if (node.is(OpKind::kInput)) node.name = ports[old] = Cat("x", ports.size());
  }
  NamedTensors inputs;
  Placements strides;
  const auto follow = [&](const std::string& old, const std::string& name) {
    if (subject.flags.strides.contains(old)) strides[name] = subject.flags.strides[old];
  };
  for (const auto& [old, name] : ports) {
    if (subject.inputs) inputs[name] = subject.inputs->at(old);
    follow(old, name);
  }
  for (int count = 0; Output & output : subject.model.outputs) {
    const std::string name = Cat("y", count++);
    follow(std::exchange(output.name, name), name);
    if (output.value->name.empty()) output.value->name = name;
  }
  if (subject.inputs) subject.inputs = std::move(inputs);
  subject.flags.strides = std::move(strides);
  return {};
}

}  // namespace detfuse
