#include "runtime/port.h"

namespace detfuse {

std::string ToString(const Type& type) {
  const std::string text = Cat(type.dtype, Bracketed(type.shape));
  return type.layout == Layout::kRowMajor ? text : Cat(text, " ", type.layout);
}

Status Count::Learn(int64_t value, Bindings& bindings) const {
  bindings[symbol] = value;
  for (const Condition& requirement : requirements) {
    if (!requirement.Holds(bindings))
      return InvalidArgumentError(requirement.Failure(bindings), ", where the count ", symbol,
                                  " is ", value);
  }
  return {};
}

Intervals RangesOf(const std::vector<Count>& counts, const Bindings& bindings, Intervals open) {
  for (const Count& count : counts)
    open.try_emplace(count.symbol,
                     Interval{0, std::max<int64_t>(count.bound.Range(bindings, open).most, 0)});
  return open;
}

Status UnknownInput(const std::vector<Port>& ports, const std::string& name) {
  const std::string known = Join(ports, ", ", [](const Port& port) { return Quoted(port.name); });
  return InvalidArgumentError("the model has no input ", Quoted(name), "; it has ",
                              ports.empty() ? "none" : known);
}

StatusOr<std::vector<Tensor>> OrderInputs(const std::vector<Port>& ports,
                                          const NamedTensors& given) {
  for (const auto& [name, tensor] : given) {
    if (!Contains(ports, name, &Port::name)) return UnknownInput(ports, name);
  }
  return TryListOf(ports, [&](const Port& port) -> StatusOr<Tensor> {
    if (given.contains(port.name)) return given.at(port.name);
    return InvalidArgumentError("input ", Quoted(port.name), " (", port.type, ") was not given");
  });
}

StatusOr<Bindings> BindShapes(const std::vector<Port>& ports, const std::vector<Tensor>& inputs,
                              const std::vector<Condition>& requirements) {
  if (inputs.size() != ports.size()) {
    return InvalidArgumentError("the model has ", ports.size(), " inputs but was given ",
                                inputs.size());
  }
  Bindings bindings;
  std::unordered_map<std::string, const Port*> bound_by;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Type& type = ports[i].type;
    const Tensor& tensor = inputs[i];
    const auto refuse = [&](const auto&... cause) {
      return InvalidArgumentError("input ", Quoted(ports[i].name), " is ", tensor.dtype,
                                  Bracketed(tensor.shape), " but the model takes ", type.dtype,
                                  Bracketed(type.shape), ": ", cause...);
    };
    if (tensor.dtype != type.dtype) return refuse("the element type differs");
    if (tensor.rank() != type.rank()) return refuse("the rank differs");
    if (tensor.strides.size() != tensor.shape.size()) return refuse("each axis needs a stride");
    if (const Status size = CheckSize(tensor.shape); !size.ok()) return refuse(size.message());
    for (int axis = 0; axis < type.rank(); ++axis) {
      const int64_t extent = tensor.shape[axis];
      const std::optional<std::string> symbol = type.shape[axis].symbol();
      if (!symbol) {
        if (type.shape[axis] == extent) continue;
        return refuse("axis ", axis, " is ", extent, ", not ", type.shape[axis]);
      }
      const int64_t first = bindings.try_emplace(*symbol, extent).first->second;
      const Port* source = bound_by.try_emplace(*symbol, &ports[i]).first->second;
      if (first != extent) {
        return refuse(*symbol, " is ", extent, " here and ", first, " in ", Quoted(source->name));
      }
    }
  }
  for (const Condition& requirement : requirements) {
    if (const std::optional<std::string> symbol = requirement.value.symbol();
        symbol && requirement.relation == Condition::Relation::kEquals &&
        !bindings.contains(*symbol))
      bindings.emplace(*symbol, requirement.bound.Evaluate(bindings));
    if (!requirement.Holds(bindings)) return InvalidArgumentError(requirement.Failure(bindings));
  }
  return bindings;
}

}  // namespace detfuse
