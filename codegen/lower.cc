#include "codegen/lower.h"

#include <algorithm>

#include "ir/verifier.h"

namespace detfuse {
namespace {

Status PackConstants(Graph graph, Lowering& lowering, int threads, Plan& plan) {
  plan.constant_bytes = lowering.storage.constant_bytes;
  ASSIGN_OR_RETURN(plan.constants, Annotate(AllocateHost(plan.constant_bytes), "the weights"));
  for (const Node* node : lowering.storage.constants) {
    if (node->value.size() == 0) continue;
    const View& view = lowering.storage.views.at(node);
    std::byte* data = plan.constants.get() + view.address().Evaluate({{symbols::kConstants, 0}});
    CopyElements(node->value, {view.dtype, node->value.shape, Evaluate(view.strides, {}), data});
  }
  graph = {};
  std::map<int64_t, Allocator::Fill> in_order;
  for (auto& [owner, packed] : lowering.packed) in_order[packed.offset] = std::move(packed.fill);
  for (auto& [offset, fill] : in_order)
    std::exchange(fill, nullptr)(plan.constants.get() + offset, threads);
  return {};
}

}  // namespace

StatusOr<Plan> Lower(Graph graph, const Toolchain& toolchain, PassContext& context,
                     const CandidateOptions& options, int threads) {
  Plan plan{toolchain.arch, graph.InputPorts(), graph.OutputPorts()};
  ASSIGN_OR_RETURN(plan.requirements, Verify(graph));
  ASSIGN_OR_RETURN(Storage storage, AssignStorage(graph, context.target));
  const Bindings typical = TypicalSizes(plan.inputs);
  Lowering lowering{toolchain, context, storage, typical};
  ASSIGN_OR_RETURN(Steps made, MakeSteps(graph, lowering, options));
  plan.steps = std::move(made.steps);
  plan.typical_sizes.assign(typical.begin(), typical.end());
  std::ranges::sort(plan.typical_sizes);
  plan.counts_invalid_boxes =
      std::ranges::any_of(graph.nodes, [](const Node& node) { return node.is(op::kRoiAlign); });
  plan.modules = std::move(lowering.modules).Take();
  RETURN_IF_ERROR(PackConstants(std::move(graph), lowering, threads, plan));
  for (const Dim& bytes : lowering.storage.buffer_bytes) plan.buffers.push_back({bytes});
  PlanMemory(made.uses, plan);
  return plan;
}

}  // namespace detfuse
