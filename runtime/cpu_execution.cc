#include "runtime/cpu_execution.h"

namespace detfuse {

StatusOr<std::byte*> CpuExecution::Reserve(Block& block, int64_t bytes) const {
  if (bytes > block.bytes || options_.separate_buffers) {
    block = {};
    ASSIGN_OR_RETURN(block.memory, Annotate(options_.separate_buffers ? AllocateFenced(bytes)
                                                                      : AllocateHost(bytes),
                                            "the workspace"));
    block.bytes = bytes;
  }
  return block.memory.get();
}

Status CpuExecution::PlaceBuffers(BoundPlan& bound) {
  const Workspace layout = LayOutWorkspace(linked_->plan, bound);
  const bool apart = options_.separate_buffers;
  workspace_.resize(apart ? layout.offsets.size() : 1);
  if (lent_.data) RETURN_IF_ERROR(lent_.Holds(layout.bytes));
  for (size_t i = 0; i < layout.offsets.size(); ++i) {
    ASSIGN_OR_RETURN(const std::byte* base, lent_.data ? lent_.data
                                            : apart ? Reserve(workspace_[i], bound.buffer_bytes[i])
                                                    : Reserve(workspace_[0], layout.bytes));
    bound.bindings[symbols::Buffer(i)] =
        reinterpret_cast<int64_t>(base) + (apart ? 0 : layout.offsets[i]);
  }
  return {};
}

Status CpuExecution::Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const Plan& plan = linked_->plan;
  ASSIGN_OR_RETURN(BoundPlan bound, Bind(plan, inputs, outputs));
  RETURN_IF_ERROR(PlaceBuffers(bound));
  bound.bindings[symbols::kConstants] = reinterpret_cast<int64_t>(plan.constants.get());
  bound.bindings[symbols::kInvalidBoxes] = reinterpret_cast<int64_t>(&invalid_boxes_);
  invalid_boxes_ = 0;
  choices_ = std::move(bound.choices);

  std::vector<Task> tasks;
  std::vector<const Step*> owners;  // Of each.
  int64_t scratch_bytes = kScratchHeaderBytes;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (!choices_[i].variant) continue;
    for (const Launch& launch : plan.steps[i].variants[*choices_[i].variant].launches) {
      tasks.push_back({linked_->kernels.at(&launch), Evaluate(launch.arguments, bound.bindings),
                       launch.blocks.Evaluate(bound.bindings)});
      owners.push_back(&plan.steps[i]);
      scratch_bytes = std::max(scratch_bytes, launch.scratch_bytes.Evaluate(bound.bindings));
    }
  }
  std::vector<std::byte*> scratch;
  scratch_.resize(pool_.size());
  for (Block& block : scratch_) {
    ASSIGN_OR_RETURN(scratch.emplace_back(), Reserve(block, scratch_bytes));
  }
  if (!options_.around_step) {
    pool_.Run(std::move(tasks), std::move(scratch));
    return {};
  }
  for (size_t first = 0, end = 0; first < tasks.size(); first = end) {
    while (end < tasks.size() && owners[end] == owners[first]) ++end;
    RETURN_IF_ERROR(options_.around_step(*owners[first], bound.bindings, [&] {
      pool_.Run({tasks.begin() + first, tasks.begin() + end}, scratch);
      return Status();
    }));
  }
  return {};
}

}  // namespace detfuse
