// The C interface: executions.
#include "runtime/cuda/execution.h"

#include <span>

#include "api/c/plan.h"
#include "base/float_mode.h"
#include "runtime/cuda/device.h"

using namespace detfuse;

struct detfuse_execution {
  std::unique_ptr<Execution> gpu;  // One of these two is set.
  std::unique_ptr<CpuExecution> cpu;
};

namespace {

StatusOr<std::shared_ptr<Gpu>> FindContext(const detfuse_execution_options& options, int arch) {
  if (options.simulated != 0) {
    if (options.context || options.stream || options.has_device)
      return Invalid("a simulated execution takes no context, stream or device");
    ASSIGN_OR_RETURN(const Driver simulator, OpenSimulator());
    ASSIGN_OR_RETURN(const GpuInfo gpu, FindGpu(simulator, arch));
    return Gpu::Open(simulator, gpu);
  }
  constexpr uintptr_t kLastSpecialStream = 2;  // The default streams belong to every context.
  ASSIGN_OR_RETURN(const Driver driver, OpenCudaDriver());
  auto context = static_cast<cu::Context>(options.context);
  if (!context && reinterpret_cast<uintptr_t>(options.stream) > kLastSpecialStream) {
    RETURN_IF_ERROR(driver.Check(
        driver.cuStreamGetCtx(static_cast<cu::Stream>(options.stream), &context), "the stream"));
  }
  const bool named = context != nullptr;
  if (!named)
    RETURN_IF_ERROR(driver.Check(driver.cuCtxGetCurrent(&context), "the thread's context"));
  if (context) {
    ASSIGN_OR_RETURN(std::shared_ptr<Gpu> gpu, Gpu::Borrow(driver, context));
    if (!options.has_device || gpu->info().device == options.device) return gpu;
    if (named)
      return Invalid("the context or stream is on GPU ", gpu->info().device, ", not ",
                     options.device);
  }
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus(driver));
  const size_t ordinal = options.has_device ? options.device : 0;
  if (ordinal >= gpus.size())
    return Unavailable("there is no GPU ", options.device, "; the driver lists ", gpus.size());
  return Gpu::Open(driver, gpus[ordinal]);
}

StatusOr<DeviceMemory> AllocateWith(const detfuse_allocator& allocator, void* stream,
                                    int64_t bytes) {
  void* memory = allocator.allocate(allocator.user, bytes, stream);
  if (memory == nullptr) return Unavailable("the allocator has no ", bytes, " bytes");
  DeviceMemory owned(static_cast<std::byte*>(memory), [=](std::byte* block) {
    allocator.release(allocator.user, block, bytes, stream);
  });
  if (AddressOf(owned.get()) % kBufferAlignment != 0)
    return Invalid("the allocator's memory must be aligned to ", kBufferAlignment, " bytes");
  return owned;
}

// Whether a call's tensors are the host's. They must all be, or all be on the execution's GPU.
StatusOr<bool> AreOnHost(const detfuse_execution& execution, std::span<const DLTensor> inputs,
                         std::span<const DLTensor> outputs) {
  const bool host = execution.cpu || IsOnHost(outputs.empty() ? DLTensor{} : outputs[0]);
  const int device = host ? 0 : execution.gpu->loaded().gpu().info().device;
  for (const auto* tensors : {&inputs, &outputs}) {
    for (size_t i = 0; i < tensors->size(); ++i) {
      const DLTensor& tensor = (*tensors)[i];
      const auto [type, id] = tensor.device;
      const bool on_gpu = type == kDLCUDA || type == kDLCUDAManaged;
      if (host ? IsOnHost(tensor) : on_gpu && (id == device || type == kDLCUDAManaged)) continue;
      const std::string where = IsOnHost(tensor) ? "the host"
                                : on_gpu         ? Cat("GPU ", id)
                                                 : Cat("a device of type ", static_cast<int>(type));
      return Invalid(tensors == &inputs ? "input " : "output ", i, " is on ", where, ", but ",
                     execution.cpu ? "the plan is for the CPU"
                     : host        ? "output 0 is on the host"
                                   : Cat("the execution is on GPU ", device));
    }
  }
  return host;
}

}  // namespace

detfuse_status* detfuse_execution_create(const detfuse_plan* plan,
                                         const detfuse_execution_options* given,
                                         detfuse_execution** execution) {
  if (execution) *execution = nullptr;
  return Guard(__func__, {plan, execution}, [&]() -> Status {
    ASSIGN_OR_RETURN(const auto options, ReadOptions(given));
    RETURN_IF_ERROR(CheckThreads(options.threads));
    if (!options.allocator.allocate != !options.allocator.release)
      return Invalid("an allocator needs both of its functions");
    if (options.device != 0 && !options.has_device)
      return Invalid("the options name GPU ", options.device, " but do not set has_device");
    auto made = std::make_unique<detfuse_execution>();
    if (plan->cpu) {
      CpuExecution::Options chosen{options.threads};
      if (options.team.run) chosen.team = std::bind_front(options.team.run, options.team.user);
      made->cpu = std::make_unique<CpuExecution>(plan->cpu, chosen);
    } else {
      Execution::Options chosen{static_cast<cu::Stream>(options.stream)};
      if (options.allocator.allocate)
        chosen.allocate = std::bind_front(AllocateWith, options.allocator, options.stream);
      ASSIGN_OR_RETURN(const std::shared_ptr<Gpu> gpu, FindContext(options, plan->plans[0].arch));
      ASSIGN_OR_RETURN(auto loaded, plan->LoadOn(gpu, chosen.stream));
      made->gpu = std::make_unique<Execution>(std::move(loaded), chosen);
      RETURN_IF_ERROR(made->gpu->ReserveCounter());
      // The typical sizes of symbols may take the simulator minutes.
      if (!gpu->info().simulated() || made->gpu->loaded().plan().typical_sizes.empty())
        made->gpu->CheckAhead();
    }
    *execution = made.release();
    return {};
  });
}

void detfuse_execution_release(detfuse_execution* execution) { delete execution; }

detfuse_status* detfuse_execution_set_workspace(detfuse_execution* execution, void* memory,
                                                size_t bytes) {
  return Guard(__func__, {execution}, [&]() -> Status {
    const LentWorkspace workspace{static_cast<std::byte*>(memory),
                                  static_cast<int64_t>(std::min<size_t>(bytes, INT64_MAX))};
    RETURN_IF_ERROR(workspace.Holds(0));
    execution->cpu ? execution->cpu->Lend(workspace) : execution->gpu->Lend(workspace);
    return {};
  });
}

detfuse_status* detfuse_execution_set_stream(detfuse_execution* execution, void* stream) {
  return Guard(__func__, {execution}, [&] {
    if (execution->gpu) execution->gpu->set_stream(static_cast<cu::Stream>(stream));
    return Status();
  });
}

detfuse_status* detfuse_run(detfuse_execution* execution, const DLTensor* inputs,
                            size_t input_count, const DLTensor* outputs, size_t output_count) {
  const femode_t callers_mode = CurrentFloatMode();
  return Guard(__func__, {execution, outputs}, [&]() -> Status {
    ASSIGN_OR_RETURN(const std::vector<Tensor> from, FromDLPack(inputs, input_count, "input"));
    ASSIGN_OR_RETURN(const std::vector<Tensor> to, FromDLPack(outputs, output_count, "output"));
    ASSIGN_OR_RETURN(const bool host,
                     AreOnHost(*execution, {inputs, input_count}, {outputs, output_count}));
    if (execution->gpu)
      return host ? execution->gpu->RunOnHost(from, to) : execution->gpu->Run(from, to);
    const FloatModeScope mode(&callers_mode);
    return execution->cpu->Run(from, to);
  });
}

detfuse_status* detfuse_execution_invalid_boxes(detfuse_execution* execution, int64_t* count) {
  return Guard(__func__, {execution, count}, [&]() -> Status {
    ASSIGN_OR_RETURN(*count, execution->cpu ? StatusOr<int64_t>(execution->cpu->invalid_boxes())
                                            : execution->gpu->InvalidBoxes());
    return {};
  });
}
