#include "runtime/cpu/executable.h"

#include <map>
#include <span>

#include "absl/cleanup/cleanup.h"
#include "runtime/cpu/box_table.h"
#include "runtime/cpu/filter.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/overlap.h"

namespace detfuse {
namespace {

// What one run holds.
struct Memory {
  WorkspacePool::Loan block;       // The workspace, and then each thread's scratch.
  std::vector<HostMemory> fenced;  // In place of that.
  std::vector<std::byte*> scratch;
};

class CpuExecution final : public Execution {
 public:
  CpuExecution(const CpuExecutable& executable, Options options)
      : Execution(std::move(options)),
        executable_(executable.shared_from_this(), &executable),
        pool_(options_.threads, options_.team) {}

  Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override;
  StatusOr<std::vector<Ints>> ResultShapes() const override { return shapes_; }
  StatusOr<int64_t> InvalidBoxes() const override { return InvalidBoxesIn(counters_); }
  std::string Describe() const override {
    return Cat(pool_.size(), pool_.size() == 1 ? " thread" : " threads");
  }

 private:
  Status Reserve(int64_t scratch_bytes, Memory& memory);
  Status RunSteps(const Memory& memory);
  std::span<const Launch> LaunchesOf(size_t step) const;

  std::shared_ptr<const CpuExecutable> executable_;
  ThreadPool pool_;
  Ints counters_ = Ints(CountCounters(executable_->plan()));
  StatusOr<std::vector<Ints>> shapes_ = InvalidArgumentError("no run has succeeded");
};

Status CpuExecution::Reserve(int64_t scratch_bytes, Memory& memory) {
  const auto place = [&](size_t buffer, const std::byte* address) {
    bound_.bindings[symbols::Buffer(buffer)] = reinterpret_cast<int64_t>(address);
  };
  if (options_.separate_buffers) {
    Ints sizes = bound_.buffer_bytes;
    sizes.insert(sizes.end(), pool_.size(), scratch_bytes);
    for (size_t i = 0; i < sizes.size(); ++i) {
      ASSIGN_OR_RETURN(memory.fenced.emplace_back(),
                       Annotate(AllocateFenced(sizes[i]), "the workspace"));
      std::byte* address = memory.fenced.back().get();
      i < bound_.buffer_bytes.size() ? place(i, address) : memory.scratch.push_back(address);
    }
    return {};
  }

  // Threads share no page, or each would prefetch another's lines.
  const auto in_pages = [](int64_t bytes) { return *RoundUp(bytes, 4096).constant(); };
  const Workspace layout = LayOutWorkspace(executable_->plan(), bound_);
  std::byte* given = callers_workspace_.data;
  if (given) RETURN_IF_ERROR(callers_workspace_.Holds(layout.bytes));
  const int64_t first = given ? 0 : in_pages(layout.bytes), stride = in_pages(scratch_bytes);
  const int64_t bytes = SaturatingAdd(first, SaturatingMul(stride, pool_.size()));
  ASSIGN_OR_RETURN(memory.block, executable_->workspaces().Take(bytes, {}, AllocateHost));
  std::byte* own = memory.block->memory.get();
  for (size_t i = 0; i < layout.offsets.size(); ++i)
    place(i, (given ? given : own) + layout.offsets[i]);
  for (int i = 0; i < pool_.size(); ++i) memory.scratch.push_back(own + first + i * stride);
  return {};
}

std::span<const Launch> CpuExecution::LaunchesOf(size_t step) const {
  const std::optional<int> variant = bound_.choices[step].variant;
  return variant ? executable_->plan().steps[step].variants[*variant].launches
                 : std::span<const Launch>();
}

// The threads get all the steps up to the next count at once.
Status CpuExecution::RunSteps(const Memory& memory) {
  const Plan& plan = executable_->plan();
  Bindings& bindings = bound_.bindings;
  std::vector<Task> tasks;
  tasks.reserve(plan.steps.size());
  const auto run = [&] {
    pool_.Run(tasks, memory.scratch);
    return OkStatus();
  };
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    if (!plan.counts.empty() && step.elements.Evaluate(bindings) == 0) bound_.choices[i] = {};
    for (const Launch& launch : LaunchesOf(i)) {
      tasks.push_back({executable_->kernel(launch), Evaluate(launch.arguments, bindings),
                       launch.blocks.Evaluate(bindings)});
    }
    if (!tasks.empty() && (options_.around_step || step.count >= 0)) {
      RETURN_IF_ERROR(options_.around_step ? options_.around_step(*this, step, bindings, run)
                                           : run());
      tasks.clear();
    }
    if (step.count >= 0)
      RETURN_IF_ERROR(plan.counts[step.count].Learn(counters_[step.count + 1], bindings));
  }
  pool_.Run(std::move(tasks), memory.scratch);
  return {};
}

Status CpuExecution::Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Plan& plan = executable_->plan();
  shapes_ = InvalidArgumentError("the last run failed");
  ASSIGN_OR_RETURN(bound_, Bind(plan, inputs, outputs));
  RETURN_IF_ERROR(CheckApart(plan, {}, outputs));
  if (const std::vector<size_t> overlapped = OverlappedInputs(inputs, outputs);
      !overlapped.empty()) {
    std::vector<Tensor> copies = inputs;
    for (const size_t i : overlapped) {
      const Type& type = plan.inputs[i].type;
      ASSIGN_OR_RETURN(copies[i], Copy(inputs[i], type.dtype, type.layout));
    }
    return Run(copies, outputs);
  }
  std::ranges::fill(counters_, 0);

  Bindings& bindings = bound_.bindings;
  int64_t scratch_bytes = kScratchHeaderBytes;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    for (const Launch& launch : LaunchesOf(i))
      scratch_bytes = std::max(scratch_bytes, launch.scratch_bytes.Most(bindings, bound_.counts));
  }
  Memory memory;
  const absl::Cleanup give_back = [&] {
    executable_->workspaces().Return(std::move(memory.block));
  };
  RETURN_IF_ERROR(Reserve(*RoundUp(scratch_bytes, kScratchHeaderBytes).constant(), memory));
  bindings[symbols::kConstants] = reinterpret_cast<int64_t>(plan.constants.get());
  BindCounters(plan, reinterpret_cast<int64_t>(counters_.data()), bindings);
  RETURN_IF_ERROR(RunSteps(memory));
  shapes_ = detfuse::ResultShapes(plan, bindings, counters_);
  return shapes_.status();
}

}  // namespace

StatusOr<std::shared_ptr<const CpuExecutable>> CpuExecutable::Load(Plan plan, Linker linker) {
  static const HostKernels kHandWritten = [] {
    HostKernels all = {{"order_boxes", cpu::OrderBoxes},
                       {"pack_filter", cpu::PackFilter},
                       {"roi_align", RoiAlignOnHost},
                       {"weigh_boxes", cpu::WeighBoxes}};
    for (const auto family : {SelectionKernels, MaskKernels}) all.merge(family());
    return all;
  }();
  std::shared_ptr<CpuExecutable> linked(new CpuExecutable(std::move(plan)));
  std::vector<ObjectFile> objects;
  std::map<int, size_t> object_of;  // By module.
  for (const Launch* launch : linked->launches()) {
    const Module& module = linked->plan().modules[launch->module];
    if (!module.source.empty() && object_of.emplace(launch->module, objects.size()).second)
      objects.push_back({module.binary, launch->entry});
  }
  if (const std::string fault = linker(objects, linked->code_); !fault.empty())
    return UnavailableError("cannot link the kernels: ", fault);
  for (const Launch* launch : linked->launches()) {
    const auto object = object_of.find(launch->module);
    linked->kernels_[launch] = object == object_of.end()
                                   ? kHandWritten.at(launch->entry)
                                   : reinterpret_cast<HostKernel>(objects[object->second].address);
  }
  return linked;
}

std::unique_ptr<Execution> CpuExecutable::Start(Execution::Options options) const {
  return std::make_unique<CpuExecution>(*this, std::move(options));
}

}  // namespace detfuse
