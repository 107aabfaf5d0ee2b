#include "runtime/cpu/executable.h"

#include <map>

#include "runtime/cpu/box_table.h"
#include "runtime/cpu/filter.h"
#include "runtime/overlap.h"

namespace detfuse {

StatusOr<std::shared_ptr<const LinkedPlan>> Link(Plan plan, Linker linker) {
  static const std::map<std::string, HostKernel> kHandWritten = {{"order_boxes", cpu::OrderBoxes},
                                                                 {"pack_filter", cpu::PackFilter},
                                                                 {"roi_align", RoiAlignOnHost},
                                                                 {"weigh_boxes", cpu::WeighBoxes}};
  auto linked = std::make_shared<LinkedPlan>(LinkedPlan{std::move(plan)});
  std::vector<ObjectFile> objects;
  std::map<int, size_t> object_of;  // By module.
  std::vector<const Launch*> generated;
  for (const Step& step : linked->plan.steps) {
    for (const Variant& variant : step.variants) {
      for (const Launch& launch : variant.launches) {
        const Module& module = linked->plan.modules[launch.module];
        if (module.source.empty()) {
          linked->kernels[&launch] = kHandWritten.at(launch.entry);
          continue;
        }
        if (object_of.emplace(launch.module, objects.size()).second)
          objects.push_back({module.binary, launch.entry});
        generated.push_back(&launch);
      }
    }
  }
  if (const std::string fault = linker(objects, linked->code); !fault.empty())
    return Unavailable("cannot link the kernels: ", fault);
  for (const Launch* launch : generated)
    linked->kernels[launch] =
        reinterpret_cast<HostKernel>(objects[object_of[launch->module]].address);
  return linked;
}

// What one run holds.
struct CpuExecution::Memory {
  explicit Memory(WorkspacePool& pool) : pool(pool) {}
  ~Memory() { pool.Return(std::move(block)); }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  WorkspacePool& pool;
  WorkspacePool::Loan block;       // The workspace, and then each thread's scratch.
  std::vector<HostMemory> fenced;  // In place of that.
  std::vector<std::byte*> scratch;
};

Status CpuExecution::Reserve(BoundPlan& bound, int64_t scratch_bytes, Memory& memory) const {
  const auto place = [&](size_t buffer, const std::byte* address) {
    bound.bindings[symbols::Buffer(buffer)] = reinterpret_cast<int64_t>(address);
  };
  if (options_.separate_buffers) {
    Ints sizes = bound.buffer_bytes;
    sizes.insert(sizes.end(), pool_.size(), scratch_bytes);
    for (size_t i = 0; i < sizes.size(); ++i) {
      ASSIGN_OR_RETURN(memory.fenced.emplace_back(),
                       Annotate(AllocateFenced(sizes[i]), "the workspace"));
      std::byte* address = memory.fenced.back().get();
      i < bound.buffer_bytes.size() ? place(i, address) : memory.scratch.push_back(address);
    }
    return {};
  }

  // Threads share no page, or each would prefetch another's lines.
  const auto in_pages = [](int64_t bytes) { return *RoundUp(bytes, 4096).constant(); };
  const Workspace layout = LayOutWorkspace(linked_->plan, bound);
  if (lent_.data) RETURN_IF_ERROR(lent_.Holds(layout.bytes));
  const int64_t first = lent_.data ? 0 : in_pages(layout.bytes), stride = in_pages(scratch_bytes);
  const int64_t bytes = SaturatingAdd(first, SaturatingMul(stride, pool_.size()));
  ASSIGN_OR_RETURN(memory.block, memory.pool.Take(bytes, {}, AllocateHost));
  std::byte* own = memory.block->memory.get();
  for (size_t i = 0; i < layout.offsets.size(); ++i)
    place(i, (lent_.data ? lent_.data : own) + layout.offsets[i]);
  for (int i = 0; i < pool_.size(); ++i) memory.scratch.push_back(own + first + i * stride);
  return {};
}

Status CpuExecution::Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Plan& plan = linked_->plan;
  ASSIGN_OR_RETURN(BoundPlan bound, Bind(plan, inputs, outputs));
  RETURN_IF_ERROR(CheckApart(plan, {}, outputs));
  if (const std::vector<size_t> overlapped = OverlappedInputs(inputs, outputs);
      !overlapped.empty()) {
    std::vector<Tensor> copies = inputs;
    for (const size_t i : overlapped) {
      const Type& type = plan.inputs[i].type;
      ASSIGN_OR_RETURN(copies[i], Tensor::Allocate(type.dtype, inputs[i].shape, type.layout));
      CopyElements(inputs[i], copies[i]);
    }
    return Run(copies, outputs);
  }
  invalid_boxes_ = 0;
  choices_ = std::move(bound.choices);

  std::vector<const Launch*> launches;
  std::vector<const Step*> owners;  // Of each.
  int64_t scratch_bytes = kScratchHeaderBytes;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (!choices_[i].variant) continue;
    for (const Launch& launch : plan.steps[i].variants[*choices_[i].variant].launches) {
      launches.push_back(&launch);
      owners.push_back(&plan.steps[i]);
      scratch_bytes = std::max(scratch_bytes, launch.scratch_bytes.Evaluate(bound.bindings));
    }
  }
  Memory memory(*linked_->workspaces);
  RETURN_IF_ERROR(Reserve(bound, scratch_bytes, memory));
  bound.bindings[symbols::kConstants] = reinterpret_cast<int64_t>(plan.constants.get());
  bound.bindings[symbols::kInvalidBoxes] = reinterpret_cast<int64_t>(&invalid_boxes_);

  std::vector<Task> tasks;
  tasks.reserve(launches.size());
  for (const Launch* launch : launches) {
    tasks.push_back({linked_->kernels.at(launch), Evaluate(launch->arguments, bound.bindings),
                     launch->blocks.Evaluate(bound.bindings)});
  }
  if (!options_.around_step) {
    pool_.Run(std::move(tasks), std::move(memory.scratch));
    return {};
  }
  for (size_t first = 0, end = 0; first < tasks.size(); first = end) {
    while (end < tasks.size() && owners[end] == owners[first]) ++end;
    RETURN_IF_ERROR(options_.around_step(*owners[first], bound.bindings, [&] {
      pool_.Run({tasks.begin() + first, tasks.begin() + end}, memory.scratch);
      return Status();
    }));
  }
  return {};
}

}  // namespace detfuse
