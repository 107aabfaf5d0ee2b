#include "codegen/lower.h"

#include <algorithm>

#include "codegen/memory.h"
#include "codegen/variants.h"
#include "ir/verifier.h"
#include "passes/group.h"

namespace detfuse {
namespace {

Status PackConstants(Graph graph, Lowering& lowering, int threads, Plan& plan) {
  plan.constant_bytes = lowering.storage.constant_bytes;
  ASSIGN_OR_RETURN(plan.constants, Annotate(AllocateHost(plan.constant_bytes), "the weights"));
  for (const Node* node : lowering.storage.constants) {
    if (node->value.size() == 0) continue;
    const View& view = lowering.storage.views.at(node);
    std::byte* data = plan.constants.get() + view.address().Evaluate({{symbols::kConstants, 0}});
    CopyElements(node->value,
                 {view.dtype, node->value.shape, Evaluate(view.map.strides, {}), data});
  }
  graph = {};
  std::map<int64_t, Provider::Fill> in_order;
  for (auto& [owner, packed] : lowering.packed) in_order[packed.offset] = std::move(packed.fill);
  for (auto& [offset, fill] : in_order)
    std::exchange(fill, nullptr)(plan.constants.get() + offset, threads);
  return {};
}

Step Describe(const std::vector<const Node*>& group, int index) {
  Step step;
  step.kind = Cat(group[0]->group->family);
  step.name = Cat("k", index, "_", step.kind);
  for (const Node* node : group) {
    step.ops.push_back(node->op->name);
    if (!node->source.empty() && std::ranges::count(step.sources, node->source) == 0) {
      step.sources.push_back(node->source);
    }
  }
  const Nodes body = GroupParts(group).body;
  step.elements = Product(body[0]->type.shape);
  for (size_t i = 1; i < body.size(); ++i) {
    if (body[i]->type.shape != body[i - 1]->type.shape)
      step.elements = Max(step.elements, Product(body[i]->type.shape));
  }
  return step;
}

BufferUse FindUse(const std::vector<const Node*>& group, const Step& step, const Storage& storage) {
  BufferUse use;
  const auto note = [&](const Node* value, std::vector<int>& buffers) {
    const auto found = storage.views.find(value);
    if (found != storage.views.end() && found->second.buffer >= 0)
      buffers.push_back(found->second.buffer);
  };
  for (const Node* node : group) {
    note(node, use.writes);
    for (const Node* operand : node->operands) note(operand, use.reads);
  }
  for (const Variant& variant : step.variants) {
    use.writes.insert(use.writes.end(), variant.scratch.begin(), variant.scratch.end());
  }
  return use;
}

}  // namespace

StatusOr<Plan> Lower(Graph graph, const Backend& backend, int threads) {
  Plan plan{backend.arch, graph.InputPorts(), graph.OutputPorts()};
  ASSIGN_OR_RETURN(plan.requirements, Verify(graph));
  Lowering lowering{backend};
  Storage& storage = lowering.storage;
  ASSIGN_OR_RETURN(storage, AssignStorage(graph));
  const size_t first_scratch = storage.buffer_bytes.size();

  std::vector<BufferUse> uses;
  for (const std::vector<const Node*>& group : graph.Groups()) {
    Step& step = plan.steps.emplace_back(Describe(group, plan.steps.size()));
    RETURN_IF_ERROR(AddVariants(group, lowering, step));
    uses.push_back(FindUse(group, step, storage));
    plan.counts_invalid_boxes |= group[0]->is("roi_align");
  }
  plan.modules = std::move(lowering.modules).Take();
  RETURN_IF_ERROR(PackConstants(std::move(graph), lowering, threads, plan));
  for (const Dim& bytes : storage.buffer_bytes) {
    plan.buffers.push_back({bytes, 0, plan.buffers.size() >= first_scratch});
  }
  PlanMemory(uses, plan);
  return plan;
}

}  // namespace detfuse
