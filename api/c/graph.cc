// The C interface: graphs and the compiler. The runtime library leaves this file out.
#include "api/c/graph.h"

#include <malloc.h>

#include "absl/strings/str_split.h"
#include "api/c/partition.h"
#include "api/c/plan.h"
#include "base/names.h"
#include "compiler/device.h"
#include "compiler/model.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "ir/type_parser.h"
#include "ops/ops.h"
#include "ops/view_builder.h"

using namespace detfuse;

namespace {

// `load(options, folder)` gives the graph.
template <class Load>
Status MakeGraph(const detfuse_graph_options* given, detfuse_graph** graph, const Load& load) {
  ASSIGN_OR_RETURN(const auto raw, ReadOptions(given));
  LoadOptions options{.from = Strings(raw.from), .to = Strings(raw.to)};
  if (raw.pixels) options.pixels = raw.pixels;
  for (const std::string& entry : Strings(raw.shapes)) {
    const size_t at = entry.rfind('=');
    if (at == std::string::npos)
      return InvalidArgumentError("the shape ", Quoted(entry), " is not NAME=n,3,h,w");
    ASSIGN_OR_RETURN(options.shapes[entry.substr(0, at)], ParseShape(entry.substr(at + 1)));
  }
  auto made = std::make_unique<detfuse_graph>();
  ASSIGN_OR_RETURN(made->graph, load(options, FolderOrNone(raw.folder)));
  made->no_pyramids = raw.no_pyramids != 0;
  made->sources = Sources::Current();
  *graph = made.release();
  return {};
}

StatusOr<Request> Translate(const detfuse_compile_options& raw) {
  if (raw.precision < DETFUSE_FP32 || raw.precision > DETFUSE_BF16)
    return InvalidArgumentError("there is no precision ", raw.precision);
  RETURN_IF_ERROR(CheckDevice(raw.device));
  RETURN_IF_ERROR(CheckThreads(raw.threads));
  Request request;
  request.device = raw.device == DETFUSE_CUDA  ? DeviceKind::kCuda
                   : raw.device == DETFUSE_CPU ? DeviceKind::kCpu
                                               : DeviceKind::kAuto;
  if (raw.archs) {
    for (const auto word : absl::StrSplit(raw.archs, ',')) {
      ASSIGN_OR_RETURN(request.archs.emplace_back(), ParseArch(Cat(word)));
    }
  }
  const bool cpu = raw.device == DETFUSE_CPU;
  const auto is_cpu = [](const Arch& arch) { return arch.cpu != nullptr; };
  if (raw.archs && raw.device != DETFUSE_AUTO && !Contains(request.archs, cpu, is_cpu)) {
    return InvalidArgumentError("archs names ", cpu ? "GPUs" : "CPUs", ", but the device is ",
                                cpu ? "the CPU" : "a GPU");
  }
  if (raw.tuning) request.tuning = raw.tuning;
  request.remark = Logger(raw.log);
  CompileOptions& options = request.options;
  options.precision = raw.precision == DETFUSE_TF32   ? Precision::kTf32
                      : raw.precision == DETFUSE_FP16 ? Precision::kFp16
                      : raw.precision == DETFUSE_BF16 ? Precision::kBf16
                                                      : Precision::kFp32;
  options.native_edges = raw.native_edges != 0;
  options.fuse = raw.no_fuse == 0;
  options.threads = raw.threads;
  options.exclude = Strings(raw.exclude);
  options.keep_fp32 = Strings(raw.keep_fp32);
  for (const std::string& rule : Strings(raw.disable)) options.disable.insert(rule);
  if (raw.cache_dir) options.cache_dir = raw.cache_dir;
  if (raw.dump_dir) options.dump_dir = raw.dump_dir;
  if (raw.cancel.requested)
    options.cancelled = std::bind_front(raw.cancel.requested, raw.cancel.user);
  return request;
}

// `model` stands for the graph's own.
Status MakePlan(const detfuse_graph& graph, Graph model, const detfuse_compile_options* given,
                detfuse_plan** plan) {
  const Sources::Scope sources(graph.sources);
  ASSIGN_OR_RETURN(const auto raw, ReadOptions(given));
  ASSIGN_OR_RETURN(Request request, Translate(raw));
  if (graph.no_pyramids) request.options.disable.insert("pyramid");
  ASSIGN_OR_RETURN(const std::vector<Device> devices, DevicesToCompileFor(request));
  ASSIGN_OR_RETURN(std::vector<Compiled> compiled,
                   CompileForEach(request, devices, std::move(model)));
  auto plans = ListOf(compiled, [](Compiled& each) { return std::move(each.plan); });
  for (Plan& each : plans) {
    if (!each.on_cpu()) continue;
    for (Module& module : each.modules) module = {.name = module.name, .binary = module.binary};
  }
  const bool on_cpu = RunsOnCpu(plans, raw.device, raw.log);
  auto made =
      std::make_unique<detfuse_plan>(std::move(plans), on_cpu, raw.log, request.options.cache_dir);
  if (!raw.archs) RETURN_IF_ERROR(made->cpu.status());  // Others may be for another machine.
  *plan = made.release();
  return {};
}

}  // namespace

detfuse_status* detfuse_graph_load_file(const char* path, const detfuse_graph_options* options,
                                        detfuse_graph** graph) {
  return Guard(__func__, {path, Result(graph)}, [&] {
    const Sources::Scope sources;
    return MakeGraph(options, graph,
                     [&](const LoadOptions& load, const Path&) { return LoadModel(path, load); });
  });
}

detfuse_status* detfuse_graph_load_memory(const void* bytes, size_t size, int32_t format,
                                          const detfuse_graph_options* options,
                                          detfuse_graph** graph) {
  return Guard(__func__, {bytes, Result(graph)}, [&] {
    if (format != DETFUSE_ONNX && format != DETFUSE_DFIR)
      return InvalidArgumentError("there is no format ", format);
    const Sources::Scope sources(Sources::InMemory());
    return MakeGraph(options, graph, [&](const LoadOptions& load, const Path& folder) {
      return ParseModel({static_cast<const char*>(bytes), size}, format == DETFUSE_DFIR, folder,
                        load);
    });
  });
}

detfuse_status* detfuse_graph_create(detfuse_graph** graph) {
  return Guard(__func__, {Result(graph)}, [&] {
    *graph = new detfuse_graph;
    return OkStatus();
  });
}

void detfuse_graph_release(detfuse_graph* graph) { delete graph; }

detfuse_status* detfuse_graph_add_input(detfuse_graph* graph, const char* name, const char* type,
                                        detfuse_value* value) {
  return Guard(__func__, {graph, name, type, value}, [&]() -> Status {
    ASSIGN_OR_RETURN(const Type parsed,
                     Annotate(ParseType(type), Cat("the type of input ", Quoted(name))));
    return graph->Name(Builder(graph->graph).Input(name, parsed), value);
  });
}

detfuse_status* detfuse_graph_add_constant(detfuse_graph* graph, const DLTensor* tensor,
                                           detfuse_value* value) {
  return Guard(__func__, {graph, tensor, value}, [&]() -> Status {
    ASSIGN_OR_RETURN(const Tensor given, Annotate(FromDLPack(*tensor), "the constant"));
    const auto address = reinterpret_cast<uintptr_t>(given.data);
    if (!IsOnHost(*tensor) ||
        (given.size() > 0 && (address == 0 || address % SizeOf(given.dtype) != 0)))
      return InvalidArgumentError(
          "a constant must be in the host's memory, and aligned to its elements");
    ASSIGN_OR_RETURN(const Tensor copy, Copy(given, given.dtype));
    return graph->Name(Builder(graph->graph).Constant(copy), value);
  });
}

detfuse_status* detfuse_graph_add_op(detfuse_graph* graph, const char* op,
                                     const detfuse_value* operands, size_t operand_count,
                                     const char* attributes, const char* dtype,
                                     detfuse_value* value) {
  return Guard(
      __func__, {graph, op, operand_count == 0 ? "" : static_cast<const void*>(operands), value},
      [&]() -> Status {
        const auto def = Ops().find(op);
        if (def == Ops().end()) {
          return InvalidArgumentError("there is no op ", Quoted(op),
                                      NearNames(op, ListOf(Ops(), &OpTable::value_type::first)));
        }
        ASSIGN_OR_RETURN(const std::vector<Node*> nodes, graph->Find({operands, operand_count}));
        ASSIGN_OR_RETURN(const Attributes parsed,
                         Annotate(ParseAttributes(attributes ? attributes : "", def->second),
                                  Cat("the attributes of ", op)));
        const std::optional<DType> type = dtype ? FromName(kDTypes, dtype) : std::nullopt;
        if (dtype && !type)
          return InvalidArgumentError(Quoted(dtype), " is none of ", Join(NamesIn(kDTypes), ", "));
        Builder builder(graph->graph);
        builder.set_source(graph->source.empty() ? Cat(op, ".", graph->values.size())
                                                 : graph->source);
        ASSIGN_OR_RETURN(Node * node, builder.Add(def->second, nodes, parsed, type));
        // Poolers are recognised in their simplest form, which the importer also gives them.
        ASSIGN_OR_RETURN(Node * folded, graph->folds_views && node->is(OpKind::kView) && !type
                                            ? FoldView(builder, *node)
                                            : StatusOr<Node*>(nullptr));
        return graph->Name(folded ? folded : node, value);
      });
}

detfuse_status* detfuse_graph_add_output(detfuse_graph* graph, const char* name,
                                         detfuse_value value) {
  return Guard(__func__, {graph, name}, [&]() -> Status {
    ASSIGN_OR_RETURN(Node * node, graph->Find(value));
    graph->graph.outputs.push_back({name, node});
    return {};
  });
}

detfuse_status* detfuse_graph_set_source(detfuse_graph* graph, const char* name) {
  return Guard(__func__, {graph, name}, [&] {
    graph->source = name;
    graph->graph.sources.try_emplace(name, name);
    return OkStatus();
  });
}

detfuse_status* detfuse_graph_prefer_channels_last(detfuse_graph* graph, detfuse_value value) {
  return Guard(__func__, {graph}, [&]() -> Status {
    ASSIGN_OR_RETURN(Node * node, graph->Find(value));
    if (node->type.rank() != 4) return InvalidArgumentError(node->type, " is not a map");
    if (node->computed() || node->is(op::kConcat)) node->type.layout = Layout::kChannelsLast;
    return {};
  });
}

detfuse_status* detfuse_graph_type_of(detfuse_graph* graph, detfuse_value value,
                                      const char** type) {
  return Guard(__func__, {graph, type}, [&]() -> Status {
    ASSIGN_OR_RETURN(const Node* node, graph->Find(value));
    graph->last_type = ToString(Type{node->type.dtype, node->type.shape});
    *type = graph->last_type.c_str();
    return {};
  });
}

detfuse_status* detfuse_compile(const detfuse_graph* graph, const detfuse_compile_options* given,
                                detfuse_plan** plan) {
  return Guard(__func__, {graph, Result(plan)},
               [&] { return MakePlan(*graph, graph->graph.Clone(), given, plan); });
}

detfuse_status* detfuse_graph_compile_and_clear(detfuse_graph* graph,
                                                const detfuse_compile_options* given,
                                                detfuse_plan** plan) {
  return Guard(__func__, {graph, Result(plan)}, [&] {
    graph->values.clear();
    const Status status = MakePlan(*graph, std::exchange(graph->graph, {}), given, plan);
    malloc_trim(0);
    return status;
  });
}
