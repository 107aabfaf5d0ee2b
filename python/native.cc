// The C interface as `detfuse._native`. Whatever can be said in Python is said there.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <detfuse/detfuse.hpp>
#include <future>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "api/c/partition.h"
#include "base/names.h"
#include "extent.h"
#include "interruptible.h"

namespace nb = nanobind;
using namespace detfuse;

namespace {

using Strings = std::vector<std::string>;
using Text = std::optional<std::string>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// A model's names need not be UTF-8.
nb::object Decode(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace"));
}

nb::object Reports() { return nb::module_::import_("detfuse._reports"); }

// A compilation's thread may outlive the interpreter, so it leaves its warnings here.
thread_local Strings* held_warnings = nullptr;

void Log(void*, const char* message) {
  if (held_warnings) return held_warnings->push_back(message);
  const nb::gil_scoped_acquire lock;
  Reports().attr("log").attr("warning")("%s", Decode(message));
}

void Translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = Reports().attr("error_type")(static_cast<int>(error.code()));
    PyErr_SetObject(type.ptr(), Decode(error.what()).ptr());
  }
}

std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The start of DLPack's DLManagedTensorVersioned, which its header may predate.
struct VersionedHead {
  static constexpr uint64_t kIsCopied = 2;
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
};

// What nanobind does not check.
void CheckCapsule(nb::handle object, bool writable, const std::string& name) {
  constexpr char kName[] = "dltensor_versioned";
  if (!PyCapsule_IsValid(object.ptr(), kName)) return;
  const auto* head = static_cast<const VersionedHead*>(PyCapsule_GetPointer(object.ptr(), kName));
  if (head->major > 1) {
    throw nb::type_error(Cat(name, " is of DLPack ", head->major, ", and detfuse reads 1").c_str());
  }
  if (writable && (head->flags & VersionedHead::kIsCopied))
    throw nb::type_error((name + " was exported as a copy, so it cannot be written").c_str());
}

// Arrays or DLPack capsules, in place.
class Arrays {
 public:
  Arrays(const nb::list& objects, bool writable) {
    for (const nb::handle object : objects)
      writable ? Add<nb::ndarray<>>(object, "output") : Add<nb::ndarray<nb::ro>>(object, "input");
  }

  Tensors tensors;

 private:
  template <class Array>
  void Add(nb::handle object, const std::string& role) {
    const std::string name = role + " " + std::to_string(tensors.size());
    CheckCapsule(object, !Array::ReadOnly, name);
    Array array;
    if (!nb::try_cast(object, array, false)) {
      const std::string kind = Cat(Array::ReadOnly ? "" : "writable ", "tensor of numbers");
      throw nb::type_error(Cat(name, " is not a ", kind, " in the machine's byte order").c_str());
    }
    tensors.push_back({const_cast<void*>(static_cast<const void*>(array.data())),
                       {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                       static_cast<int>(array.ndim()),
                       {array.dtype().code, array.dtype().bits, array.dtype().lanes},
                       const_cast<int64_t*>(array.shape_ptr()),
                       const_cast<int64_t*>(array.stride_ptr()),
                       0});
    owners_.emplace_back(array);
  }

  std::vector<nb::ndarray<nb::ro>> owners_;
};

// Runs `make(cancel)` so that a signal can interrupt it. It may refer to `borrowed` alone.
template <class Make>
auto MakeInterruptibly(nb::handle borrowed, const Make& make) {
  using Made = decltype(make(detfuse_cancel()));
  const auto task = std::make_shared<std::packaged_task<Made(const detfuse_cancel&)>>(make);
  const auto warnings = std::make_shared<Strings>();
  python::RunInterruptibly(borrowed, [task, warnings](const detfuse_cancel& cancel) {
    held_warnings = warnings.get();
    (*task)(cancel);
    held_warnings = nullptr;
  });
  for (const std::string& warning : *warnings) Log(nullptr, warning.c_str());
  return task->get_future().get();
}

Graph LoadGraph(const nb::bytes& source, std::optional<int> format, const Strings& shapes,
                const Strings& from, const Strings& to, const Text& pixels) {
  return MakeInterruptibly(source, [=, bytes = View(source)](const detfuse_cancel&) {
    const auto shape_list = Terminated(shapes), from_list = Terminated(from),
               to_list = Terminated(to);
    GraphOptions options;
    options.shapes = shape_list.data();
    options.from = from_list.data();
    options.to = to_list.data();
    options.pixels = OrNull(pixels);
    return format ? Graph::FromBytes(bytes, static_cast<detfuse_format>(*format), options)
                  : Graph::Load(std::string(bytes), options);
  });
}

Plan Compile(const Graph& graph, int device, int precision, const Text& archs, bool native_edges,
             bool fuse, int threads, const Strings& exclude, const Strings& disable,
             const Text& tuning, const Text& cache_dir, const Text& dump_dir,
             const Strings& keep_fp32, bool clear) {
  return MakeInterruptibly(nb::find(graph), [=, &graph](const detfuse_cancel& cancel) {
    const auto excluded = Terminated(exclude), disabled = Terminated(disable),
               kept = Terminated(keep_fp32);
    CompileOptions options;
    options.log.write = Log;
    options.device = device;
    options.precision = precision;
    options.archs = OrNull(archs);
    options.native_edges = native_edges;
    options.no_fuse = !fuse;
    options.threads = threads;
    options.exclude = excluded.data();
    options.disable = disabled.data();
    options.tuning = OrNull(tuning);
    options.cache_dir = OrNull(cache_dir);
    options.dump_dir = OrNull(dump_dir);
    options.cancel = cancel;
    options.keep_fp32 = kept.data();
    if (!clear) return graph.Compile(options);
    return Plan(
        internal::Get<detfuse_plan*>(detfuse_graph_compile_and_clear, graph.get(), &options));
  });
}

Plan LoadPlan(const nb::bytes& source, bool is_path, int device, const Text& cache_dir) {
  ArtifactOptions options;
  options.device = device;
  options.log.write = Log;
  options.cache_dir = OrNull(cache_dir);
  const std::string_view bytes = View(source);
  const nb::gil_scoped_release unlock;
  return is_path ? Plan::Load(std::string(bytes), options) : Plan::FromBytes(bytes, options);
}

nb::list Ports(const Plan& plan, bool outputs) {
  nb::list ports;
  const auto get = outputs ? detfuse_plan_output : detfuse_plan_input;
  for (size_t i = 0; const detfuse_port* port = get(plan.get(), i); ++i) {
    std::vector<int> bounded;
    for (int axis = 0; outputs && axis < port->rank; ++axis) {
      if (plan.IsBounded(i, axis)) bounded.push_back(axis);
    }
    ports.append(nb::make_tuple(Decode(port->name), Decode(port->type), bounded));
  }
  return ports;
}

std::vector<std::vector<int64_t>> OutputShapes(const Plan& plan, const Arrays& inputs) {
  std::vector<std::vector<int64_t>> shapes(plan.output_count());
  for (size_t i = 0; i < shapes.size(); ++i) shapes[i] = plan.OutputShape(inputs.tensors, i);
  return shapes;
}

nb::tuple PartitionGraph(const Graph& graph, std::vector<TracedModel::Tensor> tensors,
                         std::vector<TracedModel::Operator> operators, const nb::dict& solved) {
  TracedModel model{std::move(tensors), std::move(operators)};
  for (const auto [name, dim] : solved)
    model.solved[nb::cast<std::string>(name)] = python::ToDim(dim);
  const auto made = internal::Get<TracedPartition>(detfuse_graph_partition, graph.get(), &model);
  nb::list parts;
  for (const TracedPartition::Part& part : made.parts) {
    parts.append(nb::make_tuple(Graph(part.graph), part.level, part.operators, part.inputs,
                                part.outputs, ListOf(part.sizes, python::FromDim)));
  }
  return nb::make_tuple(parts, made.places);
}

// `parallel` is GOMP_parallel, which every OpenMP runtime exports.
void RunOnOpenMp(void* parallel, void (*work)(void*), void* job, int32_t threads) {
  reinterpret_cast<void (*)(void (*)(void*), void*, unsigned, unsigned)>(parallel)(work, job,
                                                                                   threads, 0);
}

void StartExecution(Execution* self, const Plan& plan, std::optional<int> device, uintptr_t stream,
                    int threads, uintptr_t openmp, bool simulated) {
  ExecutionOptions options;
  options.has_device = device.has_value();
  options.device = device.value_or(0);
  options.stream = reinterpret_cast<void*>(stream);
  options.threads = threads;
  if (openmp != 0) options.team = {RunOnOpenMp, reinterpret_cast<void*>(openmp)};
  options.simulated = simulated;
  new (self) Execution(plan, options);
}

}  // namespace

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // Programs may well hold a model as they exit.
  nb::register_exception_translator(Translate);
  module.attr("version") = detfuse_version();
  python::WatchExitAndFork();
  python::DefineExtent(module);
  module.def(
      "digest",
      [](uintptr_t memory, size_t bytes) {
        return XXH3_64bits(reinterpret_cast<const void*>(memory), bytes);
      },
      Unlocked());

  nb::class_<Arrays>(module, "Arrays").def(nb::init<const nb::list&, bool>());

  nb::class_<Plan>(module, "Plan")
      .def_static("load", LoadPlan, "source"_a, "is_path"_a, "device"_a, "cache_dir"_a.none())
      .def("save",
           [](const Plan& plan, const nb::bytes& path) {
             const std::string name(View(path));
             const nb::gil_scoped_release unlock;
             plan.Save(name);
           })
      .def("ports", Ports)
      .def("explain", [](const Plan& plan) { return Decode(plan.Explain()); })
      .def("output_shapes", OutputShapes)
      .def("workspace_size", [](const Plan& plan, const Arrays& inputs) {
        return plan.WorkspaceSize(inputs.tensors);
      });

  nb::class_<Execution>(module, "Execution")
      .def("__init__", StartExecution, "plan"_a, "device"_a.none(), "stream"_a, "threads"_a,
           "openmp"_a, "simulated"_a, Unlocked())
      .def("set_workspace",
           [](Execution& execution, uintptr_t memory, size_t bytes) {
             execution.SetWorkspace(reinterpret_cast<void*>(memory), bytes);
           })
      .def(
          "run",
          [](Execution& execution, const Arrays& inputs, const Arrays& outputs) {
            execution.Run(inputs.tensors, outputs.tensors);
          },
          Unlocked())
      .def("result_shapes", &Execution::ResultShapes, Unlocked())
      .def("invalid_boxes", &Execution::InvalidBoxes, Unlocked());

  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def_static("load", LoadGraph, "source"_a, "format"_a.none(), "shapes"_a, "cut_from"_a,
                  "cut_to"_a, "pixels"_a = nb::none())
      .def_static(
          "unfolded",
          [] { return Graph(internal::Get<detfuse_graph*>(detfuse_graph_create_unfolded)); })
      .def("input", &Graph::Input)
      .def("constant",
           [](Graph& graph, const Arrays& one) { return graph.Constant(one.tensors.at(0)); })
      .def(
          "op",
          [](Graph& graph, const std::string& op, const std::vector<detfuse_value>& operands,
             const std::string& attributes,
             const Text& dtype) { return graph.Op(op, operands, attributes, OrNull(dtype)); },
          "op"_a, "operands"_a, "attributes"_a, "dtype"_a.none())
      .def("opaque",
           [](Graph& graph, const std::vector<detfuse_value>& operands, const char* type) {
             return internal::Get<detfuse_value>(detfuse_graph_add_opaque, graph.get(),
                                                 operands.data(), operands.size(), type);
           })
      .def("output", &Graph::Output)
      .def("set_source", &Graph::SetSource)
      .def("type_of", &Graph::TypeOf)
      .def("partition", PartitionGraph)
      .def("compile", Compile, "device"_a, "precision"_a, "archs"_a.none(),
           "native_edges"_a = false, "fuse"_a = true, "threads"_a = 0, "exclude"_a = Strings(),
           "disable"_a = Strings(), "tuning"_a = nb::none(), "cache_dir"_a = nb::none(),
           "dump_dir"_a = nb::none(), "keep_fp32"_a = Strings(), "clear"_a = false);
}
