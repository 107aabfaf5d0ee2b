// The C interface: executions.
#include <span>

#include "api/c/plan.h"
#include "base/float_mode.h"

using namespace detfuse;

struct detfuse_execution {
  std::unique_ptr<Execution> runner;
  std::optional<int> gpu;  // Its ordinal.
  const Plan& plan;        // The runner's.
  bool ran = false;        // Whether the last call of `detfuse_run` succeeded.
};

namespace {

StatusOr<std::shared_ptr<Gpu>> OpenGpu(const detfuse_execution_options& options, int arch) {
  if (options.simulated != 0) {
    if (options.context || options.stream || options.has_device)
      return InvalidArgumentError("a simulated execution takes no context, stream or device");
    ASSIGN_OR_RETURN(const Driver simulator, OpenSimulator());
    ASSIGN_OR_RETURN(const GpuInfo gpu, FindGpu(simulator, arch));
    return Gpu::Open(simulator, gpu);
  }
  return FindContext(static_cast<cu::Context>(options.context),
                     static_cast<cu::Stream>(options.stream),
                     options.has_device ? std::optional(options.device) : std::nullopt);
}

StatusOr<std::shared_ptr<const Executable>> Load(const detfuse_plan& plan,
                                                 const detfuse_execution_options& options) {
  if (plan.on_cpu && options.simulated != 0 && Contains(plan.plans, false, &Plan::on_cpu)) {
    return InvalidArgumentError(
        "the plan took the CPU; to simulate its GPU kernels, load or compile it for the device "
        "DETFUSE_CUDA");
  }
  if (plan.on_cpu) return plan.cpu;
  ASSIGN_OR_RETURN(const std::shared_ptr<Gpu> gpu, OpenGpu(options, plan.first.arch));
  return plan.LoadOn(gpu, static_cast<cu::Stream>(options.stream));
}

StatusOr<DeviceMemory> AllocateWith(const detfuse_allocator& allocator, void* stream,
                                    int64_t bytes) {
  void* memory = allocator.allocate(allocator.user, bytes, stream);
  if (memory == nullptr) return UnavailableError("the allocator has no ", bytes, " bytes");
  DeviceMemory owned(static_cast<std::byte*>(memory), [=](std::byte* block) {
    allocator.release(allocator.user, block, bytes, stream);
  });
  if (AddressOf(owned.get()) % kBufferAlignment != 0)
    return InvalidArgumentError("the allocator's memory must be aligned to ", kBufferAlignment,
                                " bytes");
  return owned;
}

// Whether a call's tensors are the host's. They must all be, or all be on the execution's GPU.
StatusOr<bool> AreOnHost(std::optional<int> gpu, std::span<const DLTensor> inputs,
                         std::span<const DLTensor> outputs) {
  const bool host = !gpu || IsOnHost(outputs.empty() ? DLTensor{} : outputs[0]);
  for (const auto* tensors : {&inputs, &outputs}) {
    for (size_t i = 0; i < tensors->size(); ++i) {
      const DLTensor& tensor = (*tensors)[i];
      const auto [type, id] = tensor.device;
      const bool on_gpu = type == kDLCUDA || type == kDLCUDAManaged;
      if (host ? IsOnHost(tensor) : on_gpu && (id == gpu || type == kDLCUDAManaged)) continue;
      const std::string where = IsOnHost(tensor) ? "the host"
                                : on_gpu         ? Cat("GPU ", id)
                                                 : Cat("a device of type ", static_cast<int>(type));
      return InvalidArgumentError(tensors == &inputs ? "input " : "output ", i, " is on ", where,
                                  ", but ",
                                  !gpu   ? "the plan is for the CPU"
                                  : host ? "output 0 is on the host"
                                         : Cat("the execution is on GPU ", *gpu));
    }
  }
  return host;
}

}  // namespace

detfuse_status* detfuse_execution_create(const detfuse_plan* plan,
                                         const detfuse_execution_options* given,
                                         detfuse_execution** execution) {
  return Guard(__func__, {plan, Result(execution)}, [&]() -> Status {
    ASSIGN_OR_RETURN(const auto options, ReadOptions(given));
    RETURN_IF_ERROR(CheckThreads(options.threads));
    if (!options.allocator.allocate != !options.allocator.release)
      return InvalidArgumentError("an allocator needs both of its functions");
    if (options.device != 0 && !options.has_device)
      return InvalidArgumentError("the options name GPU ", options.device,
                                  " but do not set has_device");
    Execution::Options how{.threads = options.threads, .stream = options.stream};
    if (options.team.run) how.team = std::bind_front(options.team.run, options.team.user);
    if (options.allocator.allocate)
      how.allocate = std::bind_front(AllocateWith, options.allocator, options.stream);
    ASSIGN_OR_RETURN(const auto executable, Load(*plan, options));
    std::unique_ptr<Execution> started = executable->Start(std::move(how));
    RETURN_IF_ERROR(started->WarmUp());
    *execution =
        new detfuse_execution{std::move(started), executable->gpu_ordinal(), executable->plan()};
    return {};
  });
}

void detfuse_execution_release(detfuse_execution* execution) { delete execution; }

detfuse_status* detfuse_execution_set_workspace(detfuse_execution* execution, void* memory,
                                                size_t bytes) {
  return Guard(__func__, {execution}, [&]() -> Status {
    const CallersWorkspace workspace{static_cast<std::byte*>(memory),
                                     static_cast<int64_t>(std::min<size_t>(bytes, INT64_MAX))};
    RETURN_IF_ERROR(workspace.Holds(0));
    execution->runner->set_workspace(workspace);
    return {};
  });
}

detfuse_status* detfuse_execution_set_stream(detfuse_execution* execution, void* stream) {
  return Guard(__func__, {execution}, [&] {
    execution->runner->set_stream(stream);
    return OkStatus();
  });
}

detfuse_status* detfuse_run(detfuse_execution* execution, const DLTensor* inputs,
                            size_t input_count, const DLTensor* outputs, size_t output_count) {
  const femode_t callers_mode = CurrentFloatMode();
  if (execution) execution->ran = false;
  return Guard(__func__, {execution, outputs}, [&]() -> Status {
    ASSIGN_OR_RETURN(const std::vector<Tensor> from,
                     FromDLPack(inputs, input_count, "input", execution->plan.inputs));
    ASSIGN_OR_RETURN(const std::vector<Tensor> to,
                     FromDLPack(outputs, output_count, "output", execution->plan.outputs));
    ASSIGN_OR_RETURN(const bool host,
                     AreOnHost(execution->gpu, {inputs, input_count}, {outputs, output_count}));
    std::optional<FloatModeScope> mode;  // Only the CPU's kernels take the caller's.
    if (!execution->gpu) mode.emplace(&callers_mode);
    Execution& runner = *execution->runner;
    RETURN_IF_ERROR(host ? runner.RunOnHost(from, to) : runner.Run(from, to));
    execution->ran = true;
    return {};
  });
}

detfuse_status* detfuse_execution_result_shapes(detfuse_execution* execution, detfuse_shape* shapes,
                                                size_t output_count) {
  return Guard(__func__, {execution, shapes}, [&]() -> Status {
    if (!execution->ran)
      return InvalidArgumentError("the execution has not run, or its last run failed");
    ASSIGN_OR_RETURN(const std::vector<Ints> found, execution->runner->ResultShapes());
    if (output_count != found.size()) {
      return InvalidArgumentError("the model has ", found.size(),
                                  " outputs but was given room for the shapes of ", output_count);
    }
    for (size_t i = 0; i < found.size(); ++i) {
      shapes[i] = {std::ssize(found[i]), {}};
      std::ranges::copy(found[i], shapes[i].extents);
    }
    return {};
  });
}

detfuse_status* detfuse_execution_invalid_boxes(detfuse_execution* execution, int64_t* count) {
  return Guard(__func__, {execution, count}, [&]() -> Status {
    ASSIGN_OR_RETURN(*count, execution->runner->InvalidBoxes());
    return {};
  });
}
