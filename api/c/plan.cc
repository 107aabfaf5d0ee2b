// The C interface: plans and artifacts.
#include "api/c/plan.h"

#include "runtime/artifact.h"
#include "runtime/cpu/executable.h"
#include "runtime/cpu/isa.h"
#include "runtime/explanation.h"

using namespace detfuse;

namespace {

StatusOr<std::shared_ptr<const Executable>> LoadOnCpu(const std::vector<Plan>& plans) {
  ASSIGN_OR_RETURN(const Cpu* cap, CapOfEnvironment());
  ASSIGN_OR_RETURN(const Plan* plan, ChooseCpuPlan(plans, cap));
  ASSIGN_OR_RETURN(std::shared_ptr<const Executable> loaded, CpuExecutable::Load(*plan));
  return loaded;
}

// `read(lasting)` gives the plans.
Status Open(const detfuse_artifact_options* given, detfuse_plan** plan, const auto& read) {
  ASSIGN_OR_RETURN(const auto options, ReadOptions(given));
  RETURN_IF_ERROR(CheckDevice(options.device));
  ASSIGN_OR_RETURN(std::vector<Plan> plans, read(options.lasting != 0));
  const bool cpu = options.device == DETFUSE_CPU;
  if (options.device != DETFUSE_AUTO && !Contains(plans, cpu, &Plan::on_cpu)) {
    return InvalidArgumentError("the artifact has no plan for a ", cpu ? "CPU" : "GPU",
                                ", only for ", ArchNames(plans));
  }
  const bool on_cpu = RunsOnCpu(plans, options.device, options.log);
  if (!on_cpu) RETURN_IF_ERROR(CopyGpuWeights(plans));
  auto made =
      std::make_unique<detfuse_plan>(std::move(plans), on_cpu, options.log,
                                     options.cache_dir ? options.cache_dir : DefaultCacheFolder());
  RETURN_IF_ERROR(made->cpu.status());
  *plan = made.release();
  return {};
}

}  // namespace

detfuse_plan::detfuse_plan(std::vector<Plan> compiled, bool on_cpu, detfuse_log log,
                           const Path& cache)
    : plans(std::move(compiled)),
      on_cpu(on_cpu),
      first(*std::ranges::find(plans, on_cpu, &Plan::on_cpu)),
      cpu(on_cpu ? LoadOnCpu(plans) : std::shared_ptr<const Executable>()),
      validation{cache, Logger(log)} {
  const Plan* const running = cpu.ok() && *cpu ? &(*cpu)->plan() : nullptr;
  for (const Plan& plan : plans) {
    if (running ? plan.isa == running->isa : plan.on_cpu() == on_cpu) explanation += Explain(plan);
  }
  const auto describe = [&](const std::vector<Port>& ports, std::vector<detfuse_port>& described) {
    for (const auto& [name, type] : ports) {
      detfuse_port& port = described.emplace_back(
          detfuse_port{name.c_str(), types_.emplace_back(ToString(type)).c_str(),
                       ToDLPack(type.dtype), type.rank(), type.layout == Layout::kChannelsLast});
      for (int axis = 0; axis < type.rank(); ++axis)
        port.shape[axis] = type.shape[axis].constant().value_or(-1);
    }
  };
  describe(first.inputs, inputs);
  describe(first.outputs, outputs);
  const auto holds_count = [&](const Dim& extent) {
    return std::ranges::any_of(SymbolsOf({extent}), [&](const std::string& symbol) {
      return Contains(first.counts, symbol, &Count::symbol);
    });
  };
  for (const Port& port : first.outputs) bounded.push_back(ListOf(port.type.shape, holds_count));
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
    ASSIGN_OR_RETURN(std::vector<Ints> shapes, detfuse::OutputShapes(first, tensors));
    sizes = std::make_shared<Sizes>(Sizes{std::move(tensors), std::move(shapes)});
    if (const std::unique_lock lock{sizes_mutex_, std::try_to_lock}) sizes_ = sizes;
  }
  return std::shared_ptr<const std::vector<Ints>>(sizes, &sizes->outputs);
}

detfuse_status* detfuse_plan_load_file(const char* path, const detfuse_artifact_options* options,
                                       detfuse_plan** plan) {
  return Guard(__func__, {path, Result(plan)}, [&] {
    const Sources::Scope sources;
    return Open(options, plan, [&](bool) { return ReadArtifact(path); });
  });
}

detfuse_status* detfuse_plan_load_memory(const void* bytes, size_t size,
                                         const detfuse_artifact_options* options,
                                         detfuse_plan** plan) {
  return Guard(__func__, {bytes, Result(plan)}, [&] {
    return Open(options, plan, [&](bool lasting) {
      return DecodeArtifact({static_cast<const char*>(bytes), size}, lasting);
    });
  });
}

detfuse_status* detfuse_plan_save(const detfuse_plan* plan, const char* path) {
  return Guard(__func__, {plan, path}, [&]() -> Status {
    for (const Plan& each : plan->plans) {
      if (each.check_constants) RETURN_IF_ERROR(each.check_constants());
    }
    const Sources::Scope sources(plan->sources);
    Files files;
    files.emplace_back(path, EncodeArtifact(plan->plans));
    return WriteFiles(files);
  });
}

int32_t detfuse_plan_device(const detfuse_plan* plan) {
  return !plan ? DETFUSE_AUTO : plan->on_cpu ? DETFUSE_CPU : DETFUSE_CUDA;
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
    ASSIGN_OR_RETURN(std::vector<Tensor> tensors,
                     FromDLPack(inputs, input_count, "input", plan->first.inputs));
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
    ASSIGN_OR_RETURN(const std::vector<Tensor> tensors,
                     FromDLPack(inputs, input_count, "input", plan->first.inputs));
    *bytes = 0;
    for (const Plan& each : plan->plans) {
      if (each.on_cpu() != plan->on_cpu) continue;
      ASSIGN_OR_RETURN(const int64_t needed, WorkspaceBytes(each, tensors));
      *bytes = std::max<size_t>(*bytes, needed);
    }
    return {};
  });
}
