// The C interface: plans and artifacts.
#include "api/c/plan.h"

#include "runtime/artifact.h"
#include "runtime/explanation.h"

using namespace detfuse;

namespace {

Status Decode(std::string_view bytes, const detfuse_artifact_options* given, detfuse_plan** plan) {
  ASSIGN_OR_RETURN(const auto options, ReadOptions(given));
  ASSIGN_OR_RETURN(std::vector<Plan> plans, DecodeArtifact(bytes));
  *plan = new detfuse_plan(std::move(plans), options.log,
                           options.cache_dir ? options.cache_dir : DefaultCacheFolder());
  return {};
}

}  // namespace

detfuse_plan::detfuse_plan(std::vector<Plan> compiled, detfuse_log log, const Path& cache)
    : plans(std::move(compiled)), validation{cache, Logger(log)} {
  for (const Plan& plan : plans) explanation += Explain(plan, ArchName(plan));
  const auto describe = [&](const std::vector<Port>& ports, std::vector<detfuse_port>& described) {
    for (const auto& [name, type] : ports) {
      detfuse_port& port = described.emplace_back(
          detfuse_port{name.c_str(), types_.emplace_back(ToString(type)).c_str(),
                       ToDLPack(type.dtype), type.rank(), type.layout == Layout::kChannelsLast});
      for (int axis = 0; axis < type.rank(); ++axis)
        port.shape[axis] = type.shape[axis].constant().value_or(-1);
    }
  };
  describe(plans[0].inputs, inputs);
  describe(plans[0].outputs, outputs);
  const auto holds_count = [&](const Dim& extent) {
    return std::ranges::any_of(SymbolsOf({extent}), [&](const std::string& symbol) {
      return Contains(plans[0].counts, symbol, &Count::symbol);
    });
  };
  for (const Port& port : plans[0].outputs) bounded.push_back(ListOf(port.type.shape, holds_count));
}

StatusOr<std::shared_ptr<const Executable>> detfuse_plan::LoadOn(std::shared_ptr<Gpu> gpu,
                                                                 cu::Stream stream) const {
  const std::lock_guard lock(mutex_);
  std::erase_if(loaded_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const Executable>& known = loaded_[gpu->context()];
  if (std::shared_ptr<const Executable> loaded = known.lock()) return loaded;
  ASSIGN_OR_RETURN(const Plan* plan, ChoosePlan(plans, gpu->info().arch, gpu->Describe()));
  ASSIGN_OR_RETURN(std::shared_ptr<const Executable> loaded,
                   GpuExecutable::Load(std::move(gpu), *plan, validation, stream));
  known = loaded;
  return loaded;
}

StatusOr<std::shared_ptr<const std::vector<Ints>>> detfuse_plan::OutputShapes(
    std::vector<Tensor> tensors) const {
  std::shared_ptr<const Sizes> sizes;
  if (const std::unique_lock lock{sizes_mutex_, std::try_to_lock}) sizes = sizes_;
  const auto alike = [](const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.shape == b.shape;
  };
  if (!sizes || !std::ranges::equal(tensors, sizes->inputs, alike)) {
    ASSIGN_OR_RETURN(std::vector<Ints> shapes, detfuse::OutputShapes(plans[0], tensors));
    sizes = std::make_shared<Sizes>(Sizes{std::move(tensors), std::move(shapes)});
    if (const std::unique_lock lock{sizes_mutex_, std::try_to_lock}) sizes_ = sizes;
  }
  return std::shared_ptr<const std::vector<Ints>>(sizes, &sizes->outputs);
}

detfuse_status* detfuse_plan_load_file(const char* path, const detfuse_artifact_options* options,
                                       detfuse_plan** plan) {
  return Guard(__func__, {path, Result(plan)}, [&]() -> Status {
    const Sources::Scope sources;
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
    return Annotate(Decode(bytes, options, plan), path);
  });
}

detfuse_status* detfuse_plan_load_memory(const void* bytes, size_t size,
                                         const detfuse_artifact_options* options,
                                         detfuse_plan** plan) {
  return Guard(__func__, {bytes, Result(plan)},
               [&] { return Decode({static_cast<const char*>(bytes), size}, options, plan); });
}

detfuse_status* detfuse_plan_save(const detfuse_plan* plan, const char* path) {
  return Guard(__func__, {plan, path}, [&] {
    if (plan->cpu)
      return InvalidArgumentError(
          "an artifact holds kernels for GPUs, and this plan is for the CPU");
    const Sources::Scope sources(plan->sources);
    return WriteFiles({{path, EncodeArtifact(plan->plans)}});
  });
}

void detfuse_plan_release(detfuse_plan* plan) { delete plan; }

size_t detfuse_plan_input_count(const detfuse_plan* plan) { return plan ? plan->inputs.size() : 0; }

size_t detfuse_plan_output_count(const detfuse_plan* plan) {
  return plan ? plan->outputs.size() : 0;
}

const detfuse_port* detfuse_plan_input(const detfuse_plan* plan, size_t index) {
  return index < detfuse_plan_input_count(plan) ? &plan->inputs[index] : nullptr;
}

const detfuse_port* detfuse_plan_output(const detfuse_plan* plan, size_t index) {
  return index < detfuse_plan_output_count(plan) ? &plan->outputs[index] : nullptr;
}

int32_t detfuse_plan_output_is_bounded(const detfuse_plan* plan, size_t output, int32_t axis) {
  const detfuse_port* port = detfuse_plan_output(plan, output);
  return port && axis >= 0 && axis < port->rank && plan->bounded[output][axis];
}

const char* detfuse_plan_explain(const detfuse_plan* plan) {
  return plan ? plan->explanation.c_str() : "";
}

detfuse_status* detfuse_plan_output_shape(const detfuse_plan* plan, const DLTensor* inputs,
                                          size_t input_count, size_t output, int64_t* shape) {
  return Guard(__func__, {plan}, [&]() -> Status {
    ASSIGN_OR_RETURN(std::vector<Tensor> tensors, FromDLPack(inputs, input_count, "input"));
    ASSIGN_OR_RETURN(const auto known, plan->OutputShapes(std::move(tensors)));
    const std::vector<Ints>& shapes = *known;
    if (output >= shapes.size())
      return InvalidArgumentError("there is no output ", output, " among ", shapes.size());
    if (shape == nullptr && !shapes[output].empty())
      return InvalidArgumentError("the shape is null");
    std::ranges::copy(shapes[output], shape);
    return {};
  });
}

detfuse_status* detfuse_plan_workspace_size(const detfuse_plan* plan, const DLTensor* inputs,
                                            size_t input_count, size_t* bytes) {
  return Guard(__func__, {plan, bytes}, [&]() -> Status {
    ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, FromDLPack(inputs, input_count, "input"));
    *bytes = 0;
    for (const Plan& each : plan->plans) {
      ASSIGN_OR_RETURN(const int64_t needed, WorkspaceBytes(each, tensors));
      *bytes = std::max<size_t>(*bytes, needed);
    }
    return {};
  });
}
