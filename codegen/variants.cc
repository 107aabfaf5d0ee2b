#include "codegen/variants.h"

#include <algorithm>

#include "ops/ops.h"
#include "passes/analysis/family.h"
#include "passes/analysis/sections.h"

namespace detfuse {
namespace {

KernelOperand OperandOf(const View& view) { return {view.address(), view.dtype, view.map.strides}; }

// Fused kernels count these in 32 bits.
Decision CheckRoiAlignSize(const Node& anchor) {
  constexpr auto kAtMost = Condition::Relation::kAtMost;
  const Shape& shape = anchor.type.shape;
  Decision decision = Decision::Yes();
  decision.Require({"the number of rows of bins", shape[0] * shape[2], kAtMost, kMaxExtent});
  decision.Require({"the size of a row of bins", shape[1] * shape[3], kAtMost, kMaxExtent});
  return decision;
}

LaneLimits LimitsOf(const Nodes& group, bool guarded, const Backend& backend) {
  return {group[0]->group->load_lanes, group[0]->group->epilogue_lanes, guarded, backend.cpu_lanes};
}

}  // namespace

Launch ModuleSet::Add(Kernel kernel, const std::string& step) {
  const auto [entry, fresh] = by_source_.try_emplace(kernel.module.source, modules_.size());
  if (fresh) {
    if (kernel.module.name == kernel.launch.entry) {  // Generated; prebuilt ones keep their names.
      const int earlier = named_after_[step]++;
      kernel.module.name = earlier == 0 ? step : Cat(step, ".", earlier);
    }
    modules_.push_back(std::move(kernel.module));
  }
  kernel.launch.module = entry->second;
  return std::move(kernel.launch);
}

VariantBuilder::VariantBuilder(const Nodes& group, Lowering& lowering, bool guarded)
    : lowering_(lowering),
      lead_(GroupParts(group).lead()),
      family_(group[0]->group->family),
      limits_(LimitsOf(group, guarded, lowering.backend)) {
  if (family_ == Family::kRoiAlign) {
    const Decision size = CheckRoiAlignSize(lead_);
    if (size && guarded) {
      common_.guard = size.guard();
    } else {
      family_ = Family::kRoiAlignHandWritten;
    }
  }
  if (IsGemm(family_)) {
    for (const int i : {0, 1}) RepackIfNeeded(*lead_.operands[i]);
  }
  const std::vector<Nodes> parts = Split(group);
  for (const Nodes& part : parts)
    AddPart(&part == &parts[0] ? family_ : Family::kPointwise, part, limits_);
}

VariantBuilder::VariantBuilder(const Nodes& group, const Nodes& chained, bool stored,
                               Lowering& lowering)
    : lowering_(lowering),
      lead_(GroupParts(group).lead()),
      family_(group[0]->group->family),
      limits_(LimitsOf(group, true, lowering.backend)),
      unstored_(stored ? nullptr : &GroupParts(chained).lead().data()) {
  AddPart(family_, group, limits_);
  chained_ = ScheduleOf(family_, chained, LimitsOf(chained, true, lowering.backend));
  AddConditions(common_.guard, chained_->guard);
}

const View* VariantBuilder::ViewOfValue(const Node* value) const {
  if (const auto own = scratch_.find(value); own != scratch_.end()) return &own->second;
  const auto found = lowering_.storage.views.find(value);
  return found == lowering_.storage.views.end() || value == unstored_ ? nullptr : &found->second;
}

View VariantBuilder::AddScratch(Type type, Variant& variant) {
  if (type.rank() == 4) type.layout = Layout::kChannelsLast;
  View view = lowering_.storage.AddBuffer(type, "scratch");
  variant.scratch.push_back(view.buffer);
  return view;
}

// A tiled conv keeps its kernel whatever the strides: an operand without vectors is copied first.
void VariantBuilder::RepackIfNeeded(const Node& operand) {
  const Type packed{operand.type.dtype, operand.type.shape, Layout::kChannelsLast};
  if (ViewOfValue(&operand) == nullptr ||
      GemmLanes(lead_, *ViewOfValue(&operand), limits_).count > 1 ||
      GemmLanes(lead_, Storage().AddBuffer(packed, ""), {}).count == 1) {
    return;
  }
  const Node& copy =
      repacks_.emplace_back(Node{&Op(op::kCopy), {const_cast<Node*>(&operand)}, {}, packed});
  const View view = scratch_[&copy] = AddScratch(packed, common_);
  AddPart(Family::kLayout, {&copy}, {.allow_guard = false});
  scratch_[&operand] = view;
  if (limits_.load == 1) limits_.load = kMaxLanes;
}

// Cuts the group wherever one kernel cannot go on. Values that cross a cut go through scratch.
std::vector<Nodes> VariantBuilder::Split(const Nodes& group) {
  const Nodes body = GroupParts(group).body;
  std::vector<Nodes> parts(1);
  for (const Node* node : group) {
    if (node != &lead_ && std::ranges::count(body, node) > 0) {
      const Node* last = parts.back().back();
      if ((last == &lead_ && family_ == Family::kRoiAlignHandWritten) ||
          (!limits_.allow_guard && last->type.shape != node->type.shape)) {
        parts.emplace_back();
      }
    }
    for (const Node* operand : node->operands) {
      if (ViewOfValue(operand) == nullptr && std::ranges::count(parts.back(), operand) == 0) {
        scratch_[operand] = AddScratch(operand->type, common_);
      }
    }
    parts.back().push_back(node);
  }
  return parts;
}

Schedule VariantBuilder::ScheduleOf(Family family, const Nodes& nodes,
                                    const LaneLimits& limits) const {
  return MakeSchedule(
      family, nodes, [this](const Node* value) { return ViewOfValue(value); }, limits);
}

void VariantBuilder::AddPart(Family family, const Nodes& nodes, const LaneLimits& limits) {
  const Node& lead = GroupParts(nodes).lead();
  if (Product(lead.type.shape) == 0) return;
  Part& part = parts_.emplace_back(Part{family, &lead});
  if (family == Family::kRoiAlignHandWritten ||
      (!lowering_.backend.compiler.ok() && nodes.size() == 1 && lead.is(OpKind::kPointwise))) {
    return;
  }
  part.schedule = ScheduleOf(family, nodes, limits);
  AddConditions(common_.guard, part.schedule->guard);
}

const Schedule* VariantBuilder::AnchorSchedule() const {
  for (const Part& part : parts_) {
    if (part.schedule && part.schedule->anchor) return &*part.schedule;
  }
  return nullptr;
}

int VariantBuilder::load_lanes() const {
  return AnchorSchedule() ? AnchorSchedule()->load_lanes : 1;
}

std::vector<Candidate> VariantBuilder::Propose(const Bindings& typical,
                                               std::vector<Refusal>& refusals) const {
  if (!lowering_.backend.propose || !AnchorSchedule()) return {};
  return lowering_.backend.propose({*AnchorSchedule(), chained_ ? &*chained_ : nullptr, typical,
                                    lowering_.context.choices, refusals});
}

std::vector<Kernel> VariantBuilder::EmitPrebuilt(const Node& node) const {
  std::vector<KernelOperand> operands;
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    const View& view = *ViewOfValue(node.operands[i]);
    operands.push_back(OperandOf(
        node.is(op::kRoiAlign) ? view : Broadcast(view, node.type.shape, FirstAxis(node, i))));
  }
  operands.push_back(OperandOf(*ViewOfValue(&node)));
  if (node.is(op::kRoiAlign)) return LaunchRoiAlign(node, operands, lowering_.backend.arch);
  return {LaunchPointwise(node, operands, lowering_.backend.arch)};
}

Provider VariantBuilder::ProviderFor(Variant& variant) {
  const auto scratch = [this, &variant](const Dim& floats) {
    return AddScratch({DType::kF32, {floats}}, variant).address();
  };
  const auto constants = [this](const Node& owner, int64_t floats, const Provider::Fill& fill) {
    int64_t& bytes = lowering_.storage.constant_bytes;
    const auto [entry, fresh] = lowering_.packed.insert({&owner, {bytes, fill}});
    if (fresh) bytes += *RoundUp(floats * 4, kBufferAlignment).constant();
    return Dim::Symbol(symbols::kConstants) + entry->second.offset;
  };
  return {scratch, constants};
}

StatusOr<Variant> VariantBuilder::Build(const Candidate* candidate, const std::string& step) {
  const Backend& backend = lowering_.backend;
  Variant variant = common_;
  if (candidate) {
    variant.candidate = candidate->name;
    variant.unproven = candidate->unproven;
    variant.predicted_microseconds = candidate->microseconds;
  }
  const Provider provider = ProviderFor(variant);
  std::vector<std::string> names;
  for (const auto& [family, lead, schedule] : parts_) {
    for (Kernel& kernel : !schedule                       ? EmitPrebuilt(*lead)
                          : candidate && schedule->anchor ? candidate->generate(provider)
                                                          : backend.generate(*schedule, provider)) {
      if (kernel.module.binary.empty())
        RETURN_IF_ERROR(Annotate(backend.compiler, Cat(*lead, " needs NVRTC")));
      AddConditions(variant.guard, kernel.guard);
      names.push_back(kernel.role.empty() ? Cat(family) : kernel.role);
      variant.launches.push_back(lowering_.modules.Add(std::move(kernel), step));
    }
  }
  variant.description = Join(names, " + ");
  return variant;
}

}  // namespace detfuse
