#include "ort/kernel.h"

#include <algorithm>
#include <list>

namespace detfuse::ort {
namespace {

using Shapes = std::vector<std::vector<int64_t>>;

// Dense tensors, and the shapes and strides that they point to.
class Batch {
 public:
  explicit Batch(std::optional<int> gpu) : device_{gpu ? kDLCUDA : kDLCPU, gpu.value_or(0)} {}

  void Add(const void* data, DLDataType dtype, std::vector<int64_t> extents, bool channels_last) {
    std::vector<int64_t>& shape = lists_.emplace_back(std::move(extents));
    int64_t* strides = nullptr;
    if (channels_last && shape.size() == 4) {
      const int64_t row = shape[1] * shape[3];
      strides = lists_.emplace_back(std::vector<int64_t>{row * shape[2], 1, row, shape[1]}).data();
    }
    tensors.push_back({const_cast<void*>(data), device_, static_cast<int>(shape.size()), dtype,
                       shape.data(), strides, 0});
  }

  Tensors tensors;

 private:
  DLDevice device_;
  std::list<std::vector<int64_t>> lists_;
};

size_t IndexOf(const std::vector<Ort::ConstValueInfo>& values, const std::string& name) {
  const auto found = std::ranges::find(values, name, &Ort::ConstValueInfo::GetName);
  if (found == values.end()) throw std::logic_error(Cat("the fused node lacks ", Quoted(name)));
  return found - values.begin();
}

}  // namespace

// An execution for one run at a time. On the CPU it has no threads, and borrows the session's.
struct Kernel::Runner {
  Runner(const Plan& plan, std::optional<int> gpu, int threads)
      : execution(plan, Options(gpu, threads)) {}

  ExecutionOptions Options(std::optional<int> gpu, int threads) {
    ExecutionOptions options;
    options.has_device = gpu.has_value();
    options.device = gpu.value_or(0);
    options.threads = threads;
    options.team = {RunOnSession, this};
    return options;
  }

  static void RunOnSession(void* runner, void (*work)(void*), void* job, int32_t threads) {
    std::pair call(work, job);
    const auto join = [](void* data, size_t) {
      const auto [function, argument] = *static_cast<decltype(call)*>(data);
      function(argument);
    };
    const OrtKernelContext* context = static_cast<Runner*>(runner)->context;
    if (!Ort::Status(Ort::GetApi().KernelContext_ParallelFor(context, join, threads, 0, &call))
             .IsOK())
      work(job);
  }

  // Working them out costs as much as a small kernel, and most runs repeat the sizes of the last.
  const Shapes& OutputShapes(const Plan& plan, const Tensors& inputs) {
    Shapes shapes;
    for (const DLTensor& input : inputs) shapes.emplace_back(input.shape, input.shape + input.ndim);
    if (shapes == input_shapes && !output_shapes.empty()) return output_shapes;
    output_shapes.clear();
    for (size_t i = 0; i < plan.output_count(); ++i)
      output_shapes.push_back(plan.OutputShape(inputs, i));
    input_shapes = std::move(shapes);
    return output_shapes;
  }

  Shapes input_shapes, output_shapes;
  Execution execution;
  OrtKernelContext* context = nullptr;
};

Kernel::Kernel(Plan plan, std::optional<int> gpu, GpuMemory& memory, int threads)
    : OrtNodeComputeInfo{kApiVersion},
      plan_(std::move(plan)),
      gpu_(gpu),
      memory_(memory),
      threads_(threads) {
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return Catch([&] { static_cast<Kernel*>(self)->Run(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  idle_.emplace(std::nullopt, Take(nullptr));
}

Kernel::~Kernel() = default;

void Kernel::Attach(Ort::ConstNode fused, const std::set<std::string>& channels_last) {
  for (size_t i = 0; const detfuse_port* port = plan_.input(i); ++i)
    inputs_.push_back({IndexOf(fused.GetInputs(), port->name), channels_last.contains(port->name)});
  for (size_t i = 0; const detfuse_port* port = plan_.output(i); ++i)
    outputs_.push_back(
        {IndexOf(fused.GetOutputs(), port->name), channels_last.contains(port->name)});
}

// Work that is queued on one stream may still use the execution, so a runner keeps to that stream.
std::unique_ptr<Kernel::Runner> Kernel::Take(void* stream) {
  {
    const std::lock_guard lock(mutex_);
    for (const std::optional<void*> key : {std::optional(stream), std::optional<void*>()}) {
      if (auto entry = idle_.extract(key)) return std::move(entry.mapped());
    }
  }
  return std::make_unique<Runner>(plan_, gpu_, threads_);
}

void Kernel::Run(Ort::KernelContext context) {
  void* stream = gpu_ ? context.GetGPUComputeStream() : nullptr;
  if (gpu_) memory_.CountRun(hand_);
  Batch inputs(gpu_), outputs(gpu_);
  std::vector<std::shared_ptr<void>> uploads;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Ort::ConstValue value = context.GetInput(inputs_[i].index);
    const void* data = value.GetTensorRawData();
    // For a plugin, the `MemcpyFromHost` of 1.23 and 1.24 leaves its result on the host.
    if (gpu_ && !IsOnGpu(value))
      data = uploads.emplace_back(memory_.Upload(value, *gpu_, stream)).get();
    inputs.Add(data, plan_.input(i)->dtype, value.GetTensorTypeAndShapeInfo().GetShape(),
               inputs_[i].channels_last);
  }
  std::unique_ptr<Runner> runner = Take(stream);
  const Shapes& shapes = runner->OutputShapes(plan_, inputs.tensors);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const std::vector<int64_t>& shape = shapes[i];
    outputs.Add(context.GetOutput(outputs_[i].index, shape).GetTensorMutableRawData(),
                plan_.output(i)->dtype, shape, outputs_[i].channels_last);
  }
  runner->context = context.GetOrtKernelContext();
  runner->execution.SetStream(stream);
  runner->execution.Run(inputs.tensors, outputs.tensors);
  runner->execution.SetStream(nullptr);  // The session destroys its streams before its kernels.
  const std::lock_guard lock(mutex_);
  idle_.emplace(stream, std::move(runner));
}

}  // namespace detfuse::ort
