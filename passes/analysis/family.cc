#include "passes/analysis/family.h"

#include <algorithm>

#include "codegen/cpu/winograd.h"
#include "ops/ops.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

using enum Family;

bool IsDepthwise(const Node& conv) {
  const Shape& filter = conv.operands[1]->type.shape;
  return conv.is(op::kConv) && filter[0] == conv.get(attr::kGroups) && filter[1] == 1;
}

bool WantsTensorCores(const Node& conv) {
  return conv.data().type.dtype != DType::kF32 || conv.get(attr::kTf32);
}

Decision CanTile(const Node& conv, bool any_filter_count = false) {
  constexpr int64_t kMaxDepth = 1 << 24;
  const Type& filter = conv.operands[1]->type;
  Shape shape = filter.shape;
  if (any_filter_count && !shape[0].constant()) shape[0] = 1;
  if (!IsConstant(shape)) {
    return Decision::No("the filter's shape ", Bracketed(filter.shape),
                        " is known only at run time");
  }
  const Ints extents = Evaluate(shape, {});
  const int64_t depth = Product({extents[1], extents[2], extents[3]}).Evaluate({});
  if (depth < 1 || depth > kMaxDepth || extents[0] > kMaxDepth) {
    return Decision::No("the filter ", Bracketed(extents), " is empty or too large to tile");
  }
  return Decision::Yes();
}

Decision CanRunPacked(const Node& conv) {
  constexpr int kMaxPhases = 256;  // Each has its own copy of the filter's panels.
  Decision decision = CanTile(conv, true);
  const Ints& strides = conv.get(attr::kStrides);
  if (conv.is(op::kConvTranspose)) {
    decision.Require({"the product of the strides", strides[0] * strides[1],
                      Condition::Relation::kAtMost, kMaxPhases});
  }
  return decision;
}

// The CPU's kernel unrolls the taps of a row.
Decision CanUnrollDepthwise(const Node& conv) {
  constexpr int kMaxTaps = 32;
  Decision decision = CanTile(conv);
  decision.Require({"the filter's width", conv.operands[1]->type.shape[3],
                    Condition::Relation::kAtMost, kMaxTaps});
  return decision;
}

Decision CanRunGemm(const Node& conv) {
  constexpr int64_t kFewestFilters = 4;
  const Type &map = conv.data().type, &filter = conv.operands[1]->type;
  if (map.dtype != filter.dtype) {
    return Decision::No("the map is ", map.dtype, " but the filter is ", filter.dtype);
  }
  if (Decision tiles = CanTile(conv); !tiles) return tiles;
  const Ints extents = Evaluate(filter.shape, {});
  const int64_t groups = conv.get(attr::kGroups);
  if (groups > 1 && extents[0] / groups < kFewestFilters) {
    return Decision::No("a group has ", extents[0] / groups, " filters, too few to fill a tile");
  }
  if (groups > 1 && extents[1] * SizeOf(map.dtype) % 4 != 0) {
    return Decision::No("a group has ", extents[1], " ", map.dtype,
                        " channels, so the groups do not start on 4-byte boundaries");
  }
  const int64_t offset_groups = conv.is(op::kDeformConv) ? conv.get(attr::kOffsetGroups) : 1;
  if (offset_groups > 1 && extents[1] * groups / offset_groups * SizeOf(map.dtype) % 4 != 0) {
    return Decision::No("the channels of an offset group do not fill whole 4-byte words");
  }
  return Decision::Yes();
}

Decision CanRunMma(const Node& conv, int arch) {
  const DType type = conv.data().type.dtype;
  if (!WantsTensorCores(conv)) return Decision::No("tensor cores cannot keep fp32 accuracy");
  if (const int needed = type == DType::kF16 ? 75 : 80; arch < needed) {
    return Decision::No(type == DType::kF32 ? "tf32" : ToString(type), " tensor cores need sm_",
                        needed, ", and the target is sm_", arch);
  }
  return CanRunGemm(conv);
}

Decision CanRunFusedRoiAlign(const Node& roi, bool on_cpu) {
  constexpr int kMaxColumns = 64;  // The table of taps is in shared memory.
  constexpr int kMaxLevels = 16;   // Each adds to the kernel's arguments.
  for (const RoiLevel& level : LevelsOf(roi)) {
    if (roi.operands[level.operand]->type.dtype != roi.data().type.dtype)
      return Decision::No("its maps are of different types");
  }
  if (on_cpu) {
    return roi.get(attr::kPositionSensitive) ? Decision::No("its bins read different channels")
                                             : Decision::Yes();
  }
  const std::optional<int64_t> channels = roi.type.shape[1].constant();
  if (channels && *channels % 2 != 0 && !roi.get(attr::kPositionSensitive)) {
    return Decision::No("a channel count of ", *channels, " fills no vector of 2 or more lanes");
  }
  Decision decision = Decision::Yes();
  decision.Require(
      {"the pooled width", roi.type.shape[3], Condition::Relation::kAtMost, kMaxColumns});
  decision.Require(
      {"the number of levels", CountLevels(roi), Condition::Relation::kAtMost, kMaxLevels});
  return decision;
}

// Fastest first. The last takes anything.
std::vector<Family> Candidates(const Node& anchor, const PassOptions& options) {
  if (anchor.is(op::kRoiAlign)) {
    if (!options.fuse) return {kRoiAlignHandWritten};
    return {kRoiAlign, kRoiAlignHandWritten};
  }
  if (!anchor.has(kConvolves)) return {*FromName(kFamilies, anchor.op->name)};
  if (IsDepthwise(anchor)) return {kConvDepthwise, kConvGeneral};
  if (options.cpu && ChooseWinograd(anchor, *options.cpu))
    return {kConvWinograd, kConvPacked, kConvGeneral};
  if (options.cpu) return {kConvPacked, kConvGeneral};
  if (!WantsTensorCores(anchor)) return {kConvTiled, kConvGeneral};
  if (!CanRunGemm(anchor)) return {kConvMma, kConvGeneral};
  return {kConvMma, kConvTiled, kConvGeneral};
}

Decision MayRun(Family family, const Node& anchor, const PassContext& context) {
  if ((family == kRoiAlign || family == kConvWinograd) && context.choices.Excludes(anchor))
    return Decision::No("it is excluded");
  if (family == kConvWinograd && context.quantises)
    return Decision::No("its rounding would break the ties of the model's quantisers");
  Decision runs = CanRun(family, anchor, context.options);
  const bool optional = std::ranges::count(kRules, ToString(family)) > 0;
  if (runs && optional && !context.choices.Allows(ToString(family), anchor))
    return Decision::No("it is disabled");
  return runs;
}

}  // namespace

Decision CanRun(Family family, const Node& anchor, const PassOptions& options) {
  const bool cpu = options.cpu.has_value();
  if (cpu ? IsGemm(family) : PacksFilter(family))
    return Decision::No("it is not a kernel for ", cpu ? "the CPU" : "a GPU");
  const auto only = [&](bool applies) {
    return applies ? Decision::Yes() : Decision::No("it does not compute this ", anchor.op->name);
  };
  const bool conv = anchor.has(kConvolves), roi = anchor.is(op::kRoiAlign);
  switch (family) {
    case kLayout:
    case kPointwise:
      break;
    case kConvMma:
      return conv ? CanRunMma(anchor, options.arch) : only(false);
    case kConvTiled:
      return conv ? CanRunGemm(anchor) : only(false);
    case kConvDepthwise:
      if (!conv || !IsDepthwise(anchor)) return only(false);
      return cpu ? CanUnrollDepthwise(anchor) : Decision::Yes();
    case kConvPacked:
      return conv ? CanRunPacked(anchor) : only(false);
    case kConvWinograd:
      return conv && ChooseWinograd(anchor, *options.cpu) ? CheckWinogradFilter(anchor)
                                                          : only(false);
    case kConvGeneral:
      return only(conv);
    case kMaxPool:
    case kAvgPool:
    case kReduce:
    case kSoftmax:
    case kGroupNorm:
      return only(anchor.op->name == ToString(family));
    case kRoiAlign:
      return roi ? CanRunFusedRoiAlign(anchor, cpu) : only(false);
    case kRoiAlignHandWritten:
      return only(roi);
  }
  return only(anchor.elementwise());
}

Family ChooseFamily(const Node& anchor, const PassContext& context,
                    std::vector<Refusal>* refusals) {
  const std::vector<Family> candidates = Candidates(anchor, context.options);
  for (const Family family : candidates) {
    const Decision decision = MayRun(family, anchor, context);
    if (decision) return family;
    if (refusals) refusals->emplace_back(Cat(family), std::vector{&anchor}, decision.reason());
  }
  return candidates.back();
}

bool CpuNeedsChannelVectors(Family family, const Node& anchor, int map) {
  return map == 0 && (family == kConvWinograd || family == kConvDepthwise || family == kMaxPool ||
                      family == kAvgPool || (family == kConvPacked && !anchor.is(op::kConv)));
}

bool NeedsChannelVectors(Family family, const Node& anchor) {
  return IsGemm(family) || (family == kRoiAlign && !anchor.get(attr::kPositionSensitive));
}

}  // namespace detfuse
