#include "runtime/execution.h"

#include <algorithm>

namespace detfuse {

StatusOr<std::vector<Tensor>> Stage(const Gpu& gpu, const std::vector<Tensor>& host,
                                    cu::Stream stream) {
  std::vector<Tensor> device(host.size());
  for (size_t i = 0; i < host.size(); ++i) {
    ASSIGN_OR_RETURN(device[i], gpu.AllocateLike(host[i]));
    RETURN_IF_ERROR(gpu.Upload(host[i], device[i], stream));
  }
  return device;
}

Execution::~Execution() { loaded_->gpu().Synchronize(options_.stream).IgnoreError(); }

Status Execution::PlaceBuffers(BoundPlan& bound) {
  const Gpu& gpu = loaded_->gpu();
  const std::vector<Buffer>& buffers = loaded_->plan().buffers;
  if (options_.separate_buffers) {
    RETURN_IF_ERROR(gpu.Synchronize(options_.stream));
    memory_.assign(buffers.size(), nullptr);
    for (size_t i = 0; i < buffers.size(); ++i) {
      ASSIGN_OR_RETURN(memory_[i], gpu.Allocate(bound.buffer_bytes[i]));
      bound.bindings[symbols::Buffer(i)] = AddressOf(memory_[i].get());
    }
    return {};
  }

  const auto [offsets, total] = LayOutWorkspace(loaded_->plan(), bound);
  memory_.resize(1);
  if (total > workspace_bytes_) {
    RETURN_IF_ERROR(gpu.Synchronize(options_.stream));
    memory_[0] = nullptr;
    workspace_bytes_ = 0;
    ASSIGN_OR_RETURN(memory_[0], Annotate(gpu.Allocate(total), "the workspace"));
    workspace_bytes_ = total;
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    bound.bindings[symbols::Buffer(i)] = AddressOf(memory_[0].get()) + offsets[i];
  }
  return {};
}

Status Execution::Start(const Launch& launch, const Bindings& bindings) const {
  constexpr int64_t kMaxBlocks = (int64_t{1} << 31) - 1;
  const int64_t blocks = launch.blocks.Evaluate(bindings);
  if (blocks == 0) return {};
  if (blocks > kMaxBlocks)
    return Invalid(blocks, " blocks are past the grid limit of ", kMaxBlocks);
  Ints arguments = Evaluate(launch.arguments, bindings);
  void* parameter = arguments.data();
  const Driver& driver = loaded_->gpu().driver();
  return driver.Check(
      driver.cuLaunchKernel(loaded_->function(launch), blocks, 1, 1, launch.threads, 1, 1,
                            launch.shared_bytes, options_.stream, &parameter, nullptr),
      launch.entry);
}

Status Execution::Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Plan& plan = loaded_->plan();
  const Gpu& gpu = loaded_->gpu();
  const Gpu::Scope scope(gpu);
  ASSIGN_OR_RETURN(BoundPlan bound, Bind(plan, inputs, outputs));
  RETURN_IF_ERROR(PlaceBuffers(bound));
  bound.bindings[symbols::kConstants] = loaded_->constants();

  if (plan.counts_invalid_boxes) {
    if (!invalid_boxes_) {
      ASSIGN_OR_RETURN(invalid_boxes_, gpu.Allocate(sizeof(uint32_t)));
    }
    const cu::Address count = AddressOf(invalid_boxes_.get());
    bound.bindings[symbols::kInvalidBoxes] = count;
    RETURN_IF_ERROR(gpu.driver().Check(gpu.driver().cuMemsetD32Async(count, 0, 1, options_.stream),
                                       "clearing the count of invalid boxes"));
  }

  choices_ = std::move(bound.choices);
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (!choices_[i].variant) continue;
    for (const Launch& launch : plan.steps[i].variants[*choices_[i].variant].launches) {
      RETURN_IF_ERROR(Annotate(Start(launch, bound.bindings), plan.steps[i].name));
    }
  }
  return {};
}

Status Execution::RunOnHost(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Gpu& gpu = loaded_->gpu();
  RETURN_IF_ERROR(Bind(loaded_->plan(), inputs, outputs).status());  // Before reading any memory.
  ASSIGN_OR_RETURN(const std::vector<Tensor> device_inputs, Stage(gpu, inputs, options_.stream));
  std::vector<Tensor> device_outputs(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    ASSIGN_OR_RETURN(device_outputs[i], gpu.AllocateLike(outputs[i]));
  }
  Status status = Run(device_inputs, device_outputs);
  status.Update(gpu.Synchronize(options_.stream));
  RETURN_IF_ERROR(status);

  for (size_t i = 0; i < outputs.size(); ++i) {
    // A download covers a tensor's gaps, which are the caller's: it lands in a copy first.
    const auto [begin, end] = outputs[i].span();
    const bool gaps = end - begin > outputs[i].size() * SizeOf(outputs[i].dtype);
    std::vector<std::byte> copy(gaps ? end - begin : 0);
    Tensor landing = outputs[i];
    if (gaps) landing.data = copy.data() - begin;
    RETURN_IF_ERROR(gpu.Download(device_outputs[i], landing, options_.stream));
    RETURN_IF_ERROR(gpu.Synchronize(options_.stream));
    if (gaps) CopyElements(landing, outputs[i]);
  }
  return {};
}

StatusOr<int64_t> Execution::InvalidBoxes() const {
  if (!invalid_boxes_) return 0;
  uint32_t count = 0;
  const Tensor device{DType::kI32, {}, {}, invalid_boxes_.get(), nullptr};
  const Tensor host{DType::kI32, {}, {}, reinterpret_cast<std::byte*>(&count), nullptr};
  RETURN_IF_ERROR(loaded_->gpu().Download(device, host, options_.stream));
  RETURN_IF_ERROR(loaded_->gpu().Synchronize(options_.stream));
  return count;
}

}  // namespace detfuse
