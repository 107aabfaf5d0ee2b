// Owning handles over the C interface, for C++17. A failed status is thrown as `detfuse::Error`,
// from the caller's own side of that interface.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "detfuse.h"
#include "tensor.hpp"

namespace detfuse {
inline namespace v2 {

namespace internal {

template <auto kRelease>
struct Releaser {
  template <class T>
  void operator()(T* handle) const {
    kRelease(handle);
  }
};

inline void Check(detfuse_status* status) {
  const std::unique_ptr<detfuse_status, Releaser<detfuse_status_release>> owner(status);
  if (status != nullptr) throw Error(detfuse_status_code(status), detfuse_status_message(status));
}

// Calls a function whose last parameter is its result.
template <class Result, class Function, class... Arguments>
Result Get(Function function, Arguments... arguments) {
  Result result{};
  Check(function(arguments..., &result));
  return result;
}

// The place of a port among those of this role, "input" or "output".
inline size_t IndexOf(std::string_view name, const std::vector<std::string>& names,
                      const std::string& role) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return found - names.begin();
  std::string text = "the model has no " + role + " \"" + std::string(name) + "\"; it has";
  for (const std::string& each : names) text.append(" \"").append(each).append("\"");
  throw Error(DETFUSE_INVALID, text);
}

template <class T>
struct Options : T {
  Options() : T{} { this->size = sizeof(T); }
};

}  // namespace internal

using ArtifactOptions = internal::Options<detfuse_artifact_options>;
using CompileOptions = internal::Options<detfuse_compile_options>;
using DivisionOptions = internal::Options<detfuse_division_options>;
using ExecutionOptions = internal::Options<detfuse_execution_options>;
using GraphOptions = internal::Options<detfuse_graph_options>;
using Tensors = std::vector<DLTensor>;

/// Copies share the compiled model.
class Plan {
 public:
  explicit Plan(detfuse_plan* handle) : handle_(handle, detfuse_plan_release) {}
  static Plan Load(const std::string& path, const ArtifactOptions& options = {}) {
    return Plan(internal::Get<detfuse_plan*>(detfuse_plan_load_file, path.c_str(), &options));
  }
  static Plan FromBytes(std::string_view bytes, const ArtifactOptions& options = {}) {
    return Plan(internal::Get<detfuse_plan*>(detfuse_plan_load_memory, bytes.data(), bytes.size(),
                                             &options));
  }
  void Save(const std::string& path) const {
    internal::Check(detfuse_plan_save(get(), path.c_str()));
  }

  detfuse_device device() const { return detfuse_device(detfuse_plan_device(get())); }
  size_t input_count() const { return detfuse_plan_input_count(get()); }
  size_t output_count() const { return detfuse_plan_output_count(get()); }
  const detfuse_port* input(size_t index) const { return detfuse_plan_input(get(), index); }
  const detfuse_port* output(size_t index) const { return detfuse_plan_output(get(), index); }
  std::vector<std::string> input_names() const { return Names(detfuse_plan_input); }
  std::vector<std::string> output_names() const { return Names(detfuse_plan_output); }
  /// These throw if there is no port of that name.
  size_t input_index(std::string_view name) const {
    return internal::IndexOf(name, input_names(), "input");
  }
  size_t output_index(std::string_view name) const {
    return internal::IndexOf(name, output_names(), "output");
  }
  const detfuse_port* input(std::string_view name) const { return input(input_index(name)); }
  const detfuse_port* output(std::string_view name) const { return output(output_index(name)); }
  bool IsBounded(size_t output, int32_t axis) const {
    return detfuse_plan_output_is_bounded(get(), output, axis) != 0;
  }
  std::string Explain() const { return detfuse_plan_explain(get()); }

  std::vector<int64_t> OutputShape(const Tensors& inputs, size_t index) const {
    int64_t shape[DETFUSE_MAX_RANK];
    internal::Check(detfuse_plan_output_shape(get(), inputs.data(), inputs.size(), index, shape));
    return {shape, shape + output(index)->rank};
  }
  size_t WorkspaceSize(const Tensors& inputs) const {
    return internal::Get<size_t>(detfuse_plan_workspace_size, get(), inputs.data(), inputs.size());
  }

  detfuse_plan* get() const { return handle_.get(); }

 private:
  std::vector<std::string> Names(decltype(&detfuse_plan_input) port) const {
    std::vector<std::string> names;
    while (const detfuse_port* next = port(get(), names.size())) names.emplace_back(next->name);
    return names;
  }

  std::shared_ptr<detfuse_plan> handle_;
};

/// An input of a run. One with no name is for the port at its place in the list.
struct Input {
  Input(TensorView tensor) : tensor(std::move(tensor)) {}  // NOLINT(google-explicit-constructor)
  Input(const DLTensor& tensor) : tensor(tensor) {}        // NOLINT(google-explicit-constructor)
  Input(std::string name, TensorView tensor) : name(std::move(name)), tensor(std::move(tensor)) {}

  std::optional<std::string> name;
  TensorView tensor;
};

/// The results of a run, in the order of the ports and by their names.
class Outputs : public std::vector<HostTensor> {
 public:
  explicit Outputs(std::vector<std::string> names) : names_(std::move(names)) {}

  const HostTensor& operator[](size_t index) const& { return at(index); }
  const HostTensor& operator[](std::string_view name) const& {
    return at(internal::IndexOf(name, names_, "output"));
  }
  /// A temporary gives a copy, which shares the elements and outlives it.
  HostTensor operator[](size_t index) const&& { return (*this)[index]; }
  HostTensor operator[](std::string_view name) const&& { return (*this)[name]; }

 private:
  std::vector<std::string> names_;
};

class Execution {
 public:
  explicit Execution(const Plan& plan, const ExecutionOptions& options = {})
      : handle_(internal::Get<detfuse_execution*>(detfuse_execution_create, plan.get(), &options)),
        plan_(plan) {}

  void SetWorkspace(void* memory, size_t bytes) {
    internal::Check(detfuse_execution_set_workspace(get(), memory, bytes));
  }
  void SetStream(void* stream) { internal::Check(detfuse_execution_set_stream(get(), stream)); }
  void Run(const Tensors& inputs, const Tensors& outputs) {
    internal::Check(
        detfuse_run(get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
  }
  /// Takes tensors on the host, as in `Run({{"image", view}})`, and allocates the outputs. They are
  /// row-major, and have their true shapes.
  Outputs Run(const std::vector<Input>& inputs) {
    const Tensors from = InOrder(inputs);
    Outputs outputs(plan_.output_names());
    for (size_t i = 0; i < plan_.output_count(); ++i)
      outputs.emplace_back(plan_.output(i)->dtype, plan_.OutputShape(from, i));
    Run(from, Tensors(outputs.begin(), outputs.end()));
    const std::vector<std::vector<int64_t>> shapes = ResultShapes();
    for (size_t i = 0; i < shapes.size(); ++i) outputs.at(i).Shrink(shapes[i]);
    return outputs;
  }
  std::vector<std::vector<int64_t>> ResultShapes() {
    std::vector<detfuse_shape> found(plan_.output_count());
    internal::Check(detfuse_execution_result_shapes(get(), found.data(), found.size()));
    std::vector<std::vector<int64_t>> shapes;
    shapes.reserve(found.size());
    for (const auto& [rank, extents] : found) shapes.emplace_back(extents, extents + rank);
    return shapes;
  }
  int64_t InvalidBoxes() { return internal::Get<int64_t>(detfuse_execution_invalid_boxes, get()); }

  detfuse_execution* get() const { return handle_.get(); }

 private:
  Tensors InOrder(const std::vector<Input>& inputs) const {
    std::vector<const TensorView*> given(plan_.input_count());
    const auto refuse = [&](size_t port, const char* why) {
      throw Error(DETFUSE_INVALID, "input \"" + std::string(plan_.input(port)->name) + "\" " + why);
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      const size_t port = inputs[i].name ? plan_.input_index(*inputs[i].name) : i;
      if (port >= given.size())
        throw Error(DETFUSE_INVALID, "the model has only " + std::to_string(port) + " inputs");
      if (std::exchange(given[port], &inputs[i].tensor)) refuse(port, "was given twice");
    }
    Tensors tensors;
    for (const TensorView* tensor : given) {
      if (tensor == nullptr) refuse(tensors.size(), "was not given");
      tensors.push_back(*tensor);
    }
    return tensors;
  }

  std::unique_ptr<detfuse_execution, internal::Releaser<detfuse_execution_release>> handle_;
  Plan plan_;
};

/// Not in the runtime library.
class Graph {
 public:
  Graph() : Graph(internal::Get<detfuse_graph*>(detfuse_graph_create)) {}
  explicit Graph(detfuse_graph* handle) : handle_(handle) {}
  static Graph Load(const std::string& path, const GraphOptions& options = {}) {
    return Graph(internal::Get<detfuse_graph*>(detfuse_graph_load_file, path.c_str(), &options));
  }
  static Graph FromBytes(std::string_view bytes, detfuse_format format,
                         const GraphOptions& options = {}) {
    return Graph(internal::Get<detfuse_graph*>(detfuse_graph_load_memory, bytes.data(),
                                               bytes.size(), format, &options));
  }

  detfuse_value Input(const std::string& name, const std::string& type) {
    return internal::Get<detfuse_value>(detfuse_graph_add_input, get(), name.c_str(), type.c_str());
  }
  detfuse_value Constant(const DLTensor& tensor) {
    return internal::Get<detfuse_value>(detfuse_graph_add_constant, get(), &tensor);
  }
  detfuse_value Op(const std::string& op, const std::vector<detfuse_value>& operands,
                   const std::string& attributes = "", const char* dtype = nullptr) {
    return internal::Get<detfuse_value>(detfuse_graph_add_op, get(), op.c_str(), operands.data(),
                                        operands.size(), attributes.c_str(), dtype);
  }
  void Output(const std::string& name, detfuse_value value) {
    internal::Check(detfuse_graph_add_output(get(), name.c_str(), value));
  }
  void SetSource(const std::string& name) {
    internal::Check(detfuse_graph_set_source(get(), name.c_str()));
  }
  void PreferChannelsLast(detfuse_value value) {
    internal::Check(detfuse_graph_prefer_channels_last(get(), value));
  }
  std::string TypeOf(detfuse_value value) {
    return internal::Get<const char*>(detfuse_graph_type_of, get(), value);
  }

  Plan Compile(const CompileOptions& options = {}) const {
    return Plan(internal::Get<detfuse_plan*>(detfuse_compile, get(), &options));
  }

  detfuse_graph* get() const { return handle_.get(); }

 private:
  std::unique_ptr<detfuse_graph, internal::Releaser<detfuse_graph_release>> handle_;
};

/// Not in the runtime library.
class Division {
 public:
  explicit Division(std::string_view onnx, const DivisionOptions& options = {})
      : handle_(
            internal::Get<detfuse_division*>(detfuse_divide, onnx.data(), onnx.size(), &options)) {}

  /// These two are null past the last.
  const detfuse_part* part(size_t index) const { return detfuse_division_part(get(), index); }
  const char* reason(size_t index) const { return detfuse_division_reason(get(), index); }
  static Plan Compile(const detfuse_part& part, const CompileOptions& options = {}) {
    return Plan(internal::Get<detfuse_plan*>(detfuse_compile, part.graph, &options));
  }

  detfuse_division* get() const { return handle_.get(); }

 private:
  std::unique_ptr<detfuse_division, internal::Releaser<detfuse_division_release>> handle_;
};

}  // namespace v2
}  // namespace detfuse
