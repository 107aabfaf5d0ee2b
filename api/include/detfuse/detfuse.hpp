// Owning handles over the C interface, for C++17. A failed status is thrown as `detfuse::Error`,
// from the caller's own side of that interface.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "detfuse.h"

namespace detfuse {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(detfuse_code code, const char* message) : std::runtime_error(message), code_(code) {}
  detfuse_code code() const { return code_; }

 private:
  detfuse_code code_;
};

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

class Plan {
 public:
  explicit Plan(detfuse_plan* handle) : handle_(handle) {}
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

  size_t input_count() const { return detfuse_plan_input_count(get()); }
  size_t output_count() const { return detfuse_plan_output_count(get()); }
  const detfuse_port* input(size_t index) const { return detfuse_plan_input(get(), index); }
  const detfuse_port* output(size_t index) const { return detfuse_plan_output(get(), index); }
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
  std::unique_ptr<detfuse_plan, internal::Releaser<detfuse_plan_release>> handle_;
};

class Execution {
 public:
  explicit Execution(const Plan& plan, const ExecutionOptions& options = {})
      : handle_(internal::Get<detfuse_execution*>(detfuse_execution_create, plan.get(), &options)),
        output_count_(plan.output_count()) {}

  void SetWorkspace(void* memory, size_t bytes) {
    internal::Check(detfuse_execution_set_workspace(get(), memory, bytes));
  }
  void SetStream(void* stream) { internal::Check(detfuse_execution_set_stream(get(), stream)); }
  void Run(const Tensors& inputs, const Tensors& outputs) {
    internal::Check(
        detfuse_run(get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
  }
  std::vector<std::vector<int64_t>> ResultShapes() {
    std::vector<detfuse_shape> found(output_count_);
    internal::Check(detfuse_execution_result_shapes(get(), found.data(), found.size()));
    std::vector<std::vector<int64_t>> shapes;
    shapes.reserve(found.size());
    for (const auto& [rank, extents] : found) shapes.emplace_back(extents, extents + rank);
    return shapes;
  }
  int64_t InvalidBoxes() { return internal::Get<int64_t>(detfuse_execution_invalid_boxes, get()); }

  detfuse_execution* get() const { return handle_.get(); }

 private:
  std::unique_ptr<detfuse_execution, internal::Releaser<detfuse_execution_release>> handle_;
  size_t output_count_;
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

}  // namespace v1
}  // namespace detfuse
