#include "codegen/variants.h"

#include <algorithm>

#include "absl/container/node_hash_map.h"
#include "ops/ops.h"
#include "passes/family.h"
#include "passes/group.h"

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

class VariantBuilder {
 public:
  VariantBuilder(const Nodes& group, Lowering& lowering, const std::string& step, bool guarded)
      : group_(group),
        lowering_(lowering),
        target_(lowering.backend),
        storage_(lowering.storage),
        step_(step),
        lead_(GroupParts(group).lead()),
        family_(group[0]->group->family),
        limits_{group[0]->group->load_lanes, group[0]->group->epilogue_lanes, guarded,
                target_.cpu_lanes} {}

  StatusOr<Variant> Build() {
    if (family_ == Family::kRoiAlign) {
      const Decision size = CheckRoiAlignSize(lead_);
      if (size && limits_.allow_guard) {
        variant_.guard = size.guard();
      } else {
        family_ = Family::kRoiAlignHandWritten;
      }
    }
    if (IsGemm(family_)) {
      for (const int i : {0, 1}) RETURN_IF_ERROR(RepackIfNeeded(*lead_.operands[i]));
    }
    const std::vector<Nodes> parts = Split();
    for (const Nodes& part : parts) {
      RETURN_IF_ERROR(Emit(&part == &parts[0] ? family_ : Family::kPointwise, part, limits_));
    }
    variant_.description = Join(kernels_, " + ");
    return std::move(variant_);
  }

  int load_lanes() const { return load_lanes_; }

 private:
  const View* ViewOfValue(const Node* value) const {
    if (const auto own = scratch_.find(value); own != scratch_.end()) return &own->second;
    const auto found = storage_.views.find(value);
    return found == storage_.views.end() ? nullptr : &found->second;
  }

  View AddScratch(Type type) {
    if (type.rank() == 4) type.layout = Layout::kChannelsLast;
    View view = storage_.AddBuffer(type, "scratch");
    variant_.scratch.push_back(view.buffer);
    return view;
  }

  // A tiled conv keeps its kernel whatever the strides: an operand without vectors is copied first.
  Status RepackIfNeeded(const Node& operand) {
    const Type packed{operand.type.dtype, operand.type.shape, Layout::kChannelsLast};
    if (ViewOfValue(&operand) == nullptr ||
        GemmLanes(lead_, *ViewOfValue(&operand), limits_).count > 1 ||
        GemmLanes(lead_, Storage().AddBuffer(packed, ""), {}).count == 1) {
      return {};
    }
    const Node copy{&Op("copy"), {const_cast<Node*>(&operand)}, {}, packed};
    const View view = scratch_[&copy] = AddScratch(packed);
    RETURN_IF_ERROR(Emit(Family::kLayout, {&copy}, {.allow_guard = false}));
    scratch_.erase(&copy);
    scratch_[&operand] = view;
    if (limits_.load == 1) limits_.load = kMaxLanes;
    return {};
  }

  // Cuts the group wherever one kernel cannot go on. Values that cross a cut go through scratch.
  std::vector<Nodes> Split() {
    const Nodes body = GroupParts(group_).body;
    std::vector<Nodes> parts(1);
    for (const Node* node : group_) {
      if (node != &lead_ && std::ranges::count(body, node) > 0) {
        const Node* last = parts.back().back();
        if ((last == &lead_ && family_ == Family::kRoiAlignHandWritten) ||
            (!limits_.allow_guard && last->type.shape != node->type.shape)) {
          parts.emplace_back();
        }
      }
      for (const Node* operand : node->operands) {
        if (ViewOfValue(operand) == nullptr && std::ranges::count(parts.back(), operand) == 0) {
          scratch_[operand] = AddScratch(operand->type);
        }
      }
      parts.back().push_back(node);
    }
    return parts;
  }

  std::vector<Kernel> EmitPrebuilt(const Node& node) const {
    std::vector<KernelOperand> operands;
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      const View& view = *ViewOfValue(node.operands[i]);
      operands.push_back(OperandOf(
          node.is("roi_align") ? view : Broadcast(view, node.type.shape, FirstAxis(node, i))));
    }
    operands.push_back(OperandOf(*ViewOfValue(&node)));
    if (node.is("roi_align")) return LaunchRoiAlign(node, operands, target_.arch);
    return {LaunchPointwise(node, operands, target_.arch)};
  }

  std::vector<Kernel> Generate(const Schedule& schedule) {
    variant_.guard.insert(variant_.guard.end(), schedule.guard.begin(), schedule.guard.end());
    if (schedule.anchor) load_lanes_ = schedule.load_lanes;
    const auto scratch = [&](const Dim& floats) {
      return AddScratch({DType::kF32, {floats}}).address();
    };
    const auto constants = [&](const Node& owner, int64_t floats, const Provider::Fill& fill) {
      const auto [entry, fresh] =
          lowering_.packed.insert({&owner, {storage_.constant_bytes, fill}});
      if (fresh) storage_.constant_bytes += *RoundUp(floats * 4, kBufferAlignment).constant();
      return Dim::Symbol(symbols::kConstants) + entry->second.offset;
    };
    return target_.generate(schedule, {scratch, constants});
  }

  Status Emit(Family family, const Nodes& nodes, const LaneLimits& limits) {
    const Node& lead = GroupParts(nodes).lead();
    if (Product(lead.type.shape) == 0) return {};
    const bool prebuilt =
        family == Family::kRoiAlignHandWritten ||
        (!target_.compiler.ok() && nodes.size() == 1 && lead.is(OpKind::kPointwise));
    const ViewOf view_of = [this](const Node* value) { return ViewOfValue(value); };
    for (Kernel& kernel :
         prebuilt ? EmitPrebuilt(lead) : Generate(MakeSchedule(family, nodes, view_of, limits))) {
      if (kernel.module.binary.empty()) {
        RETURN_IF_ERROR(Annotate(target_.compiler, Cat(lead, " needs NVRTC")));
      }
      variant_.guard.insert(variant_.guard.end(), kernel.guard.begin(), kernel.guard.end());
      kernels_.push_back(kernel.role.empty() ? Cat(family) : kernel.role);
      variant_.launches.push_back(lowering_.modules.Add(std::move(kernel), step_));
    }
    return {};
  }

  const Nodes& group_;
  Lowering& lowering_;
  const Backend& target_;
  Storage& storage_;
  const std::string& step_;
  const Node& lead_;
  Family family_;
  LaneLimits limits_;
  absl::node_hash_map<const Node*, View> scratch_;  // These hide the storage's views.
  Variant variant_;
  std::vector<std::string> kernels_;
  int load_lanes_ = 1;
};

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

Status AddVariants(const Nodes& group, Lowering& lowering, Step& step) {
  for (const bool guarded : {true, false}) {
    VariantBuilder builder(group, lowering, step.name, guarded);
    ASSIGN_OR_RETURN(step.variants.emplace_back(), builder.Build());
    if (guarded) step.load_lanes = builder.load_lanes();
    if (step.variants.back().guard.empty()) break;
  }
  step.epilogue_lanes = lowering.backend.compiler.ok() ? group[0]->group->epilogue_lanes : 1;
  return {};
}

}  // namespace detfuse
