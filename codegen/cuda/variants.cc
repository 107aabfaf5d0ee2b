#include "codegen/cuda/variants.h"

#include <algorithm>

#include "absl/container/node_hash_map.h"
#include "codegen/cuda/emit.h"
#include "ops/ops.h"
#include "passes/family.h"

namespace detfuse {
namespace {

using Nodes = std::vector<const Node*>;

KernelOperand OperandOf(const View& view) { return {view.address(), view.dtype, view.map.strides}; }

class VariantBuilder {
 public:
  VariantBuilder(const Nodes& group, const Target& target, Storage& storage, ModuleSet& modules,
                 const std::string& step, bool guarded)
      : group_(group),
        target_(target),
        storage_(storage),
        modules_(modules),
        step_(step),
        family_(group[0]->group->family),
        limits_{group[0]->group->load_lanes, group[0]->group->epilogue_lanes, guarded} {}

  StatusOr<Variant> Build() {
    const Node& first = *group_[0];
    if (family_ == Family::kRoiAlign) {
      const Decision size = CheckRoiAlignSize(first);
      if (size && limits_.allow_guard) {
        variant_.guard = size.guard();
      } else {
        family_ = Family::kRoiAlignHandWritten;
      }
    }
    if (IsGemm(family_)) {
      for (const Node* operand : first.operands) RETURN_IF_ERROR(RepackIfNeeded(*operand));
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
    const Node& conv = *group_[0];
    const Type packed{operand.type.dtype, operand.type.shape, Layout::kChannelsLast};
    if (GemmLanes(conv, *ViewOfValue(&operand), limits_).count > 1 ||
        GemmLanes(conv, Storage().AddBuffer(packed, ""), {}).count == 1) {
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
    std::vector<Nodes> parts;
    for (const Node* node : group_) {
      const Node* last = parts.empty() ? nullptr : parts.back().back();
      if (last == nullptr || (last == group_[0] && family_ == Family::kRoiAlignHandWritten) ||
          (!limits_.allow_guard && last->type.shape != node->type.shape)) {
        parts.emplace_back();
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

  Kernel EmitPrebuilt(const Node& node) const {
    std::vector<KernelOperand> operands;
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      const View& view = *ViewOfValue(node.operands[i]);
      operands.push_back(OperandOf(
          node.is("roi_align") ? view : Broadcast(view, node.type.shape, FirstAxis(node, i))));
    }
    operands.push_back(OperandOf(*ViewOfValue(&node)));
    return (node.is("roi_align") ? LaunchRoiAlign : LaunchPointwise)(node, operands, target_.arch);
  }

  Status Emit(Family family, const Nodes& nodes, const LaneLimits& limits) {
    const Node& first = *nodes[0];
    if (Product(first.type.shape) == 0) return {};
    Kernel kernel;
    if (family == Family::kRoiAlignHandWritten ||
        (!target_.compiler.ok() && nodes.size() == 1 && first.is(OpKind::kPointwise))) {
      kernel = EmitPrebuilt(first);
    } else {
      const ViewOf view_of = [this](const Node* value) { return ViewOfValue(value); };
      const Schedule schedule = MakeSchedule(family, nodes, view_of, limits);
      variant_.guard.insert(variant_.guard.end(), schedule.guard.begin(), schedule.guard.end());
      if (schedule.anchor) load_lanes_ = schedule.load_lanes;
      kernel = IsGemm(family)                ? EmitGemm(schedule, target_.arch)
               : family == Family::kRoiAlign ? EmitRoiAlign(schedule)
                                             : EmitRuns(schedule);
    }
    if (kernel.module.cubin.empty()) {
      RETURN_IF_ERROR(Annotate(target_.compiler, Cat(first, " needs NVRTC")));
    }
    kernels_.push_back(Cat(family));
    variant_.launches.push_back(modules_.Add(std::move(kernel), step_));
    return {};
  }

  const Nodes& group_;
  const Target& target_;
  Storage& storage_;
  ModuleSet& modules_;
  const std::string& step_;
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
    const auto of_step = [&](const Module& module) {
      return module.name == step || module.name.starts_with(step + ".");
    };
    const int earlier = std::ranges::count_if(modules_, of_step);
    if (kernel.module.name == kernel.launch.entry) {  // Generated; prebuilt ones keep their names.
      kernel.module.name = earlier == 0 ? step : Cat(step, ".", earlier);
    }
    modules_.push_back(std::move(kernel.module));
  }
  kernel.launch.module = entry->second;
  return std::move(kernel.launch);
}

Status AddVariants(const Nodes& group, const Target& target, Storage& storage, ModuleSet& modules,
                   Step& step) {
  for (const bool guarded : {true, false}) {
    VariantBuilder builder(group, target, storage, modules, step.name, guarded);
    ASSIGN_OR_RETURN(step.variants.emplace_back(), builder.Build());
    if (guarded) step.load_lanes = builder.load_lanes();
    if (step.variants.back().guard.empty()) break;
  }
  step.epilogue_lanes = target.compiler.ok() ? group[0]->group->epilogue_lanes : 1;
  return {};
}

}  // namespace detfuse
