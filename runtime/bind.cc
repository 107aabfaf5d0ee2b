#include "runtime/bind.h"

#include <algorithm>

namespace detfuse {
namespace {

// With room for every buffer but the variants' scratch.
StatusOr<BoundPlan> BindInputs(const Plan& plan, const std::vector<Tensor>& inputs) {
  BoundPlan bound;
  ASSIGN_OR_RETURN(bound.bindings, BindShapes(plan.inputs, inputs, plan.requirements));
  for (const Buffer& buffer : plan.buffers)
    bound.buffer_bytes.push_back(buffer.scratch ? 0 : buffer.bytes.Evaluate(bound.bindings));
  return bound;
}

void AddScratch(const Plan& plan, const Variant& variant, BoundPlan& bound) {
  for (const int buffer : variant.scratch)
    bound.buffer_bytes[buffer] = plan.buffers[buffer].bytes.Evaluate(bound.bindings);
}

// Whether each axis steps over everything inside it. Interleaved axes count as overlapping.
bool ElementsAreDistinct(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1)
      axes.emplace_back(std::abs(tensor.strides[axis]), tensor.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (stride <= reach) return false;
    reach = SaturatingAdd(reach, SaturatingMul(stride, extent - 1));
  }
  return true;
}

Status CheckOutput(const Type& type, const Tensor& tensor, const Bindings& bindings) {
  const Ints shape = Evaluate(type.shape, bindings);
  if (tensor.dtype != type.dtype || tensor.shape != shape) {
    return InvalidArgumentError("it is ", tensor.dtype, Bracketed(tensor.shape),
                                " but the result is ", type.dtype, Bracketed(shape));
  }
  if (tensor.strides.size() != shape.size())
    return InvalidArgumentError("each axis needs a stride");
  if (tensor.size() > 0 && !ElementsAreDistinct(tensor)) {
    return InvalidArgumentError("strides ", Bracketed(tensor.strides),
                                " make its elements overlap");
  }
  return {};
}

Status BindMemory(const std::string& symbol, const Tensor& tensor, Bindings& bindings) {
  const auto address = reinterpret_cast<int64_t>(tensor.data);
  if (tensor.size() > 0 && (address == 0 || address % SizeOf(tensor.dtype) != 0)) {
    return InvalidArgumentError("its address is null or not a multiple of the element size");
  }
  bindings[symbol] = address;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    bindings[symbols::Stride(symbol, axis)] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
  }
  return {};
}

Choice Choose(const Step& step, const Bindings& bindings, const Validate& validate) {
  Choice choice;
  if (step.elements.Evaluate(bindings) == 0) return choice;
  for (size_t i = 0; i < step.variants.size() && !choice.variant; ++i) {
    const std::vector<Condition>& guard = step.variants[i].guard;
    const auto broken =
        std::ranges::find_if(guard, [&](const Condition& test) { return !test.Holds(bindings); });
    std::string reason;
    if (broken != guard.end()) {
      reason = broken->Failure(bindings);
    } else if (step.variants[i].unproven && validate) {
      reason = validate(step, step.variants[i], bindings);
    }
    if (reason.empty()) choice.variant = i;
    if (choice.reason.empty()) choice.reason = std::move(reason);
  }
  return choice;
}

}  // namespace

StatusOr<std::vector<Ints>> OutputShapes(const Plan& plan, const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(const Bindings bindings, BindShapes(plan.inputs, inputs, plan.requirements));
  return ListOf(plan.outputs,
                [&](const Port& port) { return Evaluate(port.type.shape, bindings); });
}

StatusOr<std::vector<Tensor>> AllocateOutputs(const Plan& plan, const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(const Bindings bindings, BindShapes(plan.inputs, inputs, plan.requirements));
  return TryListOf(plan.outputs, [&](const Port& port) {
    const auto& [dtype, shape, layout] = port.type;
    return Annotate(Tensor::Allocate(dtype, Evaluate(shape, bindings), layout),
                    Cat("output ", Quoted(port.name)));
  });
}

Tensor Evaluate(const Region& region, const Bindings& bindings) {
  return {region.dtype, Evaluate(region.shape, bindings), Evaluate(region.strides, bindings),
          reinterpret_cast<std::byte*>(region.address().Evaluate(bindings))};
}

Workspace LayOutWorkspace(const Plan& plan, const BoundPlan& bound) {
  Ints slots(plan.buffers.size());  // Each one's size at first, then its offset.
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    int64_t& size = slots[plan.buffers[i].slot];
    size = std::max(size, bound.buffer_bytes[i]);
  }
  Workspace workspace;
  for (int64_t& slot : slots) {
    const Dim size = RoundUp(std::exchange(slot, workspace.bytes), kBufferAlignment);
    workspace.bytes = SaturatingAdd(workspace.bytes, *size.constant());
  }
  for (const Buffer& buffer : plan.buffers) workspace.offsets.push_back(slots[buffer.slot]);
  return workspace;
}

StatusOr<int64_t> WorkspaceBytes(const Plan& plan, const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(BoundPlan bound, BindInputs(plan, inputs));
  for (const Step& step : plan.steps) {
    for (const Variant& variant : step.variants) AddScratch(plan, variant, bound);
  }
  return LayOutWorkspace(plan, bound).bytes;
}

Status CallersWorkspace::Holds(int64_t needed) const {
  if (reinterpret_cast<uintptr_t>(data) % kBufferAlignment != 0)
    return InvalidArgumentError("the workspace must be aligned to ", kBufferAlignment, " bytes");
  if (bytes < needed)
    return InvalidArgumentError("the workspace has ", bytes, " bytes, and this call needs ",
                                needed);
  return {};
}

StatusOr<BoundPlan> Bind(const Plan& plan, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& outputs, const Validate& validate) {
  ASSIGN_OR_RETURN(BoundPlan bound, BindInputs(plan, inputs));
  if (outputs.size() != plan.outputs.size()) {
    return InvalidArgumentError("the model has ", plan.outputs.size(), " outputs but was given ",
                                outputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Status status = BindMemory(symbols::Input(i), inputs[i], bound.bindings);
    if (!status.ok()) return Annotate(status, Cat("input ", Quoted(plan.inputs[i].name)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    Status status = CheckOutput(plan.outputs[i].type, outputs[i], bound.bindings);
    if (status.ok()) status = BindMemory(symbols::Output(i), outputs[i], bound.bindings);
    if (!status.ok()) return Annotate(status, Cat("output ", Quoted(plan.outputs[i].name)));
  }
  for (const Step& step : plan.steps) {
    const Choice& choice = bound.choices.emplace_back(Choose(step, bound.bindings, validate));
    if (choice.variant) AddScratch(plan, step.variants[*choice.variant], bound);
  }
  return bound;
}

}  // namespace detfuse
