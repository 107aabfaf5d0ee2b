#include "runtime/cuda/execution.h"

#include <algorithm>

#include "runtime/overlap.h"

namespace detfuse {
namespace {

// Everything about the tensors but their elements.
void Spell(const std::vector<Tensor>& tensors, Ints& words) {
  words.push_back(std::ssize(tensors));
  for (const Tensor& tensor : tensors) {
    words.insert(words.end(),
                 {reinterpret_cast<int64_t>(tensor.data), static_cast<int64_t>(tensor.dtype),
                  tensor.rank(), std::ssize(tensor.strides)});
    words.insert(words.end(), tensor.shape.begin(), tensor.shape.end());
    words.insert(words.end(), tensor.strides.begin(), tensor.strides.end());
  }
}

}  // namespace

StatusOr<std::vector<Tensor>> Stage(const Gpu& gpu, const std::vector<Tensor>& host,
                                    cu::Stream stream) {
  std::vector<Tensor> device(host.size());
  for (size_t i = 0; i < host.size(); ++i) {
    ASSIGN_OR_RETURN(device[i], gpu.AllocateLike(host[i]));
    RETURN_IF_ERROR(gpu.Upload(host[i], device[i], stream));
  }
  return device;
}

// The stream may also hold replays of a captured run. But waiting for it would end a capture.
Execution::~Execution() {
  const Gpu& gpu = loaded_->gpu();
  const Gpu::Scope scope(gpu);
  if (!IsCapturing().value_or(true)) gpu.Synchronize(options_.stream).IgnoreError();
}

// `loan` is set if the memory is to go back to the pool.
StatusOr<cu::Address> Execution::FindWorkspace(bool capturing, WorkspacePool::Loan& loan) {
  const int64_t needed = options_.separate_buffers ? 0 : layout_.bytes;
  const int64_t kept = captured_.empty() ? 0 : captured_.back()->bytes;
  if (lent_.data) RETURN_IF_ERROR(lent_.Holds(needed));
  const int64_t lacking = lent_.data || needed <= kept ? 0 : needed;
  if (!capturing) {
    ASSIGN_OR_RETURN(loan, pool().Take(lacking, {this, options_.stream},
                                       std::bind_front(&Execution::Allocate, this)));
  } else if (lacking > 0) {
    // A capture can follow no work outside it, so no other execution's block will do.
    WorkspacePool::Loan block = pool().Withdraw(lacking, this);
    if (!block) {
      const int64_t bytes = std::max(lacking, kept + kept / 2);
      ASSIGN_OR_RETURN(DeviceMemory memory, Annotate(Allocate(bytes), "the workspace"));
      block = std::make_unique<WorkspacePool::Block>(std::move(memory), bytes);
    }
    captured_.push_back(std::move(block));
  }
  if (!loan)
    return AddressOf(lent_.data || captured_.empty() ? lent_.data : captured_.back()->memory.get());
  // Even an equal handle may be another stream: each thread's default one has the same.
  if (loan->end && loan->last.execution != this)
    RETURN_IF_ERROR(loan->end->Precede(options_.stream));
  return AddressOf(loan->memory.get());
}

Status Execution::Return(WorkspacePool::Loan loan) {
  if (!loan->end) loan->end = std::make_unique<StreamMark>(loaded_->gpu());
  loan->last = {this, options_.stream};
  Status status = loan->end->Set(options_.stream);
  if (status.ok()) {
    pool().Return(std::move(loan));
  } else {
    loaded_->gpu().Synchronize(options_.stream).IgnoreError();  // Before it is freed.
  }
  return status;
}

Status Execution::PlaceBuffers(cu::Address workspace) {
  const Gpu& gpu = loaded_->gpu();
  if (options_.separate_buffers) {
    RETURN_IF_ERROR(gpu.Synchronize(options_.stream));
    separate_.clear();
  }
  for (size_t i = 0; i < layout_.offsets.size(); ++i) {
    cu::Address address = workspace + layout_.offsets[i];
    if (options_.separate_buffers) {
      ASSIGN_OR_RETURN(separate_.emplace_back(), gpu.Allocate(bound_.buffer_bytes[i]));
      address = AddressOf(separate_.back().get());
    }
    bound_.bindings[symbols::Buffer(i)] = address;
  }
  return {};
}

StatusOr<DeviceMemory> Execution::Allocate(int64_t bytes) const {
  if (!options_.allocate) return loaded_->gpu().Allocate(bytes);
  ASSIGN_OR_RETURN(DeviceMemory memory, options_.allocate(bytes));
  return DeviceMemory(memory.get(), [memory, loaded = loaded_](std::byte*) mutable {
    const Gpu::Scope scope(loaded->gpu());
    memory.reset();
  });
}

Status Execution::ReserveCounter() {
  if (!loaded_->plan().counts_invalid_boxes || invalid_boxes_) return {};
  const Gpu::Scope scope(loaded_->gpu());
  ASSIGN_OR_RETURN(invalid_boxes_, Allocate(sizeof(uint32_t)));
  return ClearCounter();
}

Status Execution::ClearCounter() const {
  if (!invalid_boxes_) return {};
  const Driver& driver = loaded_->gpu().driver();
  return driver.Check(
      driver.cuMemsetD32Async(AddressOf(invalid_boxes_.get()), 0, 1, options_.stream),
      "clearing the count of invalid boxes");
}

StatusOr<bool> Execution::IsCapturing() const {
  const Driver& driver = loaded_->gpu().driver();
  int capture = 0;
  RETURN_IF_ERROR(
      driver.Check(driver.cuStreamIsCapturing(options_.stream, &capture), "the stream"));
  return capture != 0;
}

Status Execution::CanWait(std::string_view what) const {
  const Gpu::Scope scope(loaded_->gpu());
  ASSIGN_OR_RETURN(const bool capturing, IsCapturing());
  return capturing ? Invalid(what, " waits for the stream, which is being captured") : Status();
}

Objection Execution::Objector(bool capturing) const {
  return [this, capturing](const Step& step, const Variant& variant, const Bindings& bindings) {
    return loaded_->probation().Objection(*loaded_, step, variant, bindings, options_.stream,
                                          capturing);
  };
}

// If the typical sizes break a requirement, the first run holds the checks.
void Execution::CheckAhead() {
  const Plan& plan = loaded_->plan();
  const Bindings sizes(plan.typical_sizes.begin(), plan.typical_sizes.end());
  const auto imagine = [&](const std::vector<Port>& ports) {
    std::vector<Tensor> tensors;
    tensors.reserve(ports.size());
    for (const auto& [name, type] : ports) {
      tensors.push_back({type.dtype, Evaluate(type.shape, sizes),
                         Evaluate(DenseStrides(type.shape, type.layout), sizes),
                         reinterpret_cast<std::byte*>(kBufferAlignment)});
    }
    return tensors;
  };
  const Gpu::Scope scope(loaded_->gpu());
  Bind(plan, imagine(plan.inputs), imagine(plan.outputs), Objector(false)).status().IgnoreError();
}

Status Execution::Prepare(cu::Address workspace) {
  const Plan& plan = loaded_->plan();
  RETURN_IF_ERROR(PlaceBuffers(workspace));
  RETURN_IF_ERROR(ReserveCounter());
  bound_.bindings[symbols::kConstants] = loaded_->constants();
  bound_.bindings[symbols::kInvalidBoxes] = AddressOf(invalid_boxes_.get());
  bound_.bindings[symbols::kMultiprocessors] = loaded_->gpu().info().multiprocessors;

  calls_.clear();
  std::vector<std::vector<int>> frontiers(plan.steps.size());
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    std::set<int> after;
    for (const int earlier : step.after)
      after.insert(frontiers[earlier].begin(), frontiers[earlier].end());
    frontiers[i].assign(after.begin(), after.end());
    const std::optional<int> variant = bound_.choices[i].variant;
    if (!variant) continue;
    RETURN_IF_ERROR(AppendCalls(*loaded_, step, step.variants[*variant], bound_.bindings,
                                frontiers[i], calls_));
  }
  return {};
}

Status Execution::RunStepByStep() const {
  RETURN_IF_ERROR(ClearCounter());
  auto next = calls_.begin();
  for (const Step& step : loaded_->plan().steps) {
    std::vector<KernelCall> own;
    while (next != calls_.end() && next->step == step.name) own.push_back(*next++);
    const auto run = [&] { return StartCalls(loaded_->gpu().driver(), own, options_.stream); };
    if (!own.empty()) RETURN_IF_ERROR(options_.around_step(step, bound_.bindings, run));
  }
  return {};
}

Status Execution::Launch(bool capturing) {
  if (options_.around_step) return RunStepByStep();
  const cu::Address counter = AddressOf(invalid_boxes_.get());
  if (!capturing && calls_.size() > 1) return graph_.Launch(calls_, counter, options_.stream);
  RETURN_IF_ERROR(ClearCounter());
  return StartCalls(loaded_->gpu().driver(), calls_, options_.stream);
}

Status Execution::Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Gpu::Scope scope(loaded_->gpu());
  ASSIGN_OR_RETURN(const bool capturing, IsCapturing());
  Ints call = {capturing};
  Spell(inputs, call);
  Spell(outputs, call);
  if (call != prepared_for_ || options_.separate_buffers) {
    prepared_for_.clear();
    ASSIGN_OR_RETURN(bound_, Bind(loaded_->plan(), inputs, outputs, Objector(capturing)));
    RETURN_IF_ERROR(CheckApart(loaded_->plan(), inputs, outputs));
    layout_ = LayOutWorkspace(loaded_->plan(), bound_);
  }
  WorkspacePool::Loan loan;
  ASSIGN_OR_RETURN(const cu::Address workspace, FindWorkspace(capturing, loan));
  if (prepared_for_.empty() || workspace != prepared_workspace_) {
    prepared_for_.clear();
    RETURN_IF_ERROR(Prepare(workspace));
    prepared_for_ = std::move(call);
    prepared_workspace_ = workspace;
  }
  Status status = Launch(capturing);
  if (loan) status.Update(Return(std::move(loan)));
  if (!capturing) status.Update(last_run_.Set(options_.stream));
  return status;
}

Status Execution::RunOnHost(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Gpu& gpu = loaded_->gpu();
  RETURN_IF_ERROR(Bind(loaded_->plan(), inputs, outputs).status());  // Before reading any memory.
  RETURN_IF_ERROR(CheckApart(loaded_->plan(), {}, outputs));         // The inputs are copied.
  RETURN_IF_ERROR(CanWait("a run on host tensors"));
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
    if (gaps) CopyElements(landing, outputs[i]);
  }
  return {};
}

StatusOr<int64_t> Execution::InvalidBoxes() const {
  if (!invalid_boxes_) return 0;
  RETURN_IF_ERROR(CanWait("the count of invalid boxes"));
  uint32_t count = 0;
  const Tensor device{DType::kI32, {}, {}, invalid_boxes_.get(), nullptr};
  const Tensor host{DType::kI32, {}, {}, reinterpret_cast<std::byte*>(&count), nullptr};
  RETURN_IF_ERROR(loaded_->gpu().Download(device, host, options_.stream));
  return count;
}

}  // namespace detfuse
