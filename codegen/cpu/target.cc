// The table of the CPU's kernel families.
#include "codegen/cpu/backend.h"
#include "codegen/cpu/emit.h"
#include "codegen/cpu/indexing.h"
#include "codegen/cpu/pool.h"
#include "codegen/cpu/reduction.h"
#include "codegen/cpu/strips.h"
#include "codegen/cpu/winograd.h"

namespace detfuse::cpu {
namespace {

using enum Condition::Relation;

Decision CanPack(const Node& conv) {
  constexpr int kMaxPhases = 256;  // Each has its own copy of the filter's panels.
  Decision decision = CheckFilterShape(conv, true);
  if (!conv.is(op::kConvTranspose)) return decision;
  const Ints& strides = conv.get(attr::kStrides);
  decision.Require({"the product of the strides", strides[0] * strides[1], kAtMost, kMaxPhases});
  return decision;
}

// The kernel unrolls the taps of a row.
Decision CanUnroll(const Node& conv) {
  constexpr int kMaxTaps = 32;
  Decision decision = CheckFilterShape(conv);
  decision.Require({"the filter's width", conv.operands[1]->type.shape[3], kAtMost, kMaxTaps});
  if (conv.is(op::kConvTranspose))
    decision.Require({"the stride along a row", conv.get(attr::kStrides)[1], kAtMost, kMaxTaps});
  return decision;
}

Decision CanRunRoiAlign(const Node& roi) {
  Decision types = CheckMapTypes(roi);
  if (types && roi.get(attr::kPositionSensitive))
    return Decision::No("its bins read different channels");
  return types;
}

bool FirstMap(const Node&, int map) { return map == 0; }

// Along the channels, and then along a row.
int ScheduleScalar(Schedule& schedule, const LaneLimits&) {
  schedule.axis = 1;
  schedule.second_axis = 3;
  return 1;
}

int ScheduleChannels(Schedule& schedule, const LaneLimits& limits) {
  ScheduleScalar(schedule, limits);
  const std::span<Access> maps = schedule.maps();
  for (Access& map : maps.first(schedule.anchor->has(kConvolves) ? 1 : maps.size())) {
    schedule.load_lanes =
        std::max(schedule.load_lanes, ChooseAccessLanes(schedule, map, 1, limits.load, limits));
  }
  return kMaxLanes;
}

// Bytes are never transposed in blocks, but the copy reads an NCHW map along its rows.
int ScheduleBytes(Schedule& schedule, const LaneLimits& limits) {
  const int limit = ScheduleChannels(schedule, limits);
  if (Access& map = schedule.maps()[0]; map.lanes == 1) {
    schedule.load_lanes = map.second_lanes =
        schedule.Adopt(WidestLanes(map.view, 3, limits.load, limits));
  }
  return limit;
}

int ScheduleDepthwise(Schedule& schedule, const LaneLimits& limits) {
  const int limit = ScheduleChannels(schedule, limits);
  Access& filter = schedule.maps()[1];
  filter.lanes = schedule.Adopt(WidestLanes(filter.view, 0, limits.load, limits));
  return limit;
}

std::vector<Candidate> ProposeChain(const Cpu& cpu, const Problem& problem) {
  if (problem.chained.empty()) return {};
  std::vector<Schedule> stages = {problem.schedule};
  stages.insert(stages.end(), problem.chained.begin(), problem.chained.end());
  if (!ChainPays(stages, cpu)) return {};
  const auto emit = [cpu, &first = problem.schedule,
                     rest = problem.chained](const Allocator& allocator) {
    Code code(first, allocator, cpu, cpu.lanes);
    EmitStrips(code, rest);
    std::vector<Kernel> kernels = code.Finish();
    kernels.back().role = "conv_chain";
    return kernels;
  };
  return {{.name = "chain", .emit = emit}};
}

}  // namespace

Target MakeTarget(const Cpu& cpu) {
  constexpr int kProduct = kOptional | kTiled | kBranches | kPacksFilter;
  const auto emitter = [cpu](void (*emit)(Code&), bool scalar = false) {
    return [=](const Schedule& schedule, const Allocator& allocator) {
      Code code(schedule, allocator, cpu, scalar ? 1 : cpu.lanes);
      emit(code);
      return code.Finish();
    };
  };
  const auto strips = emitter([](Code& code) { EmitStrips(code, {}); });
  const auto chain = std::bind_front(ProposeChain, cpu);
  const auto elementwise = [=](const Schedule& schedule, const Allocator& allocator) {
    return emitter(EmitElementwise, PrefersScalars(schedule))(schedule, allocator);
  };
  std::vector<Family> table = {
      {.name = "conv_winograd",
       .computes = [cpu](const Nodes& nodes) { return ChooseWinograd(*nodes[0], cpu).has_value(); },
       .features = kProduct | kInexact,
       .accepts = CheckWinogradFilter,
       .needs_vectors = FirstMap,
       .schedule = ScheduleChannels,
       .emit = emitter(EmitWinograd)},
      {.name = "conv_depthwise",
       .computes =
           [](const Nodes& nodes) {
             return nodes[0]->is(op::kConv, op::kConvTranspose) && IsByChannel(*nodes[0]);
           },
       .features = kOptional | kBranches | kPrologue | kReadsOnce | kChains,
       .accepts = CanUnroll,
       .needs_vectors = FirstMap,
       .filter_layout = Layout::kFiltersLast,
       .schedule = ScheduleDepthwise,
       .emit = strips,
       .propose = chain},
      {.name = "conv_direct",
       .computes = [cpu](const Nodes& nodes) { return SuitsStrips(*nodes[0], cpu); },
       .features = kProduct | kPrologue | kReadsOnce | kChains,
       .needs_vectors = [](const Node& conv, int map) { return map == 0 && !conv.is(op::kConv); },
       .schedule = ScheduleChannels,
       .emit = strips,
       .propose = chain},
      {.name = "conv_packed",
       .computes = IsDenseConv,
       .features = kProduct | kPrologue | kChains,
       .accepts = CanPack,
       // A plain conv converts its map as it packs it.
       .needs_vectors = [](const Node& conv,
                           int map) { return map == 0 && !conv.is(op::kConv, op::kBatchedConv); },
       .schedule = ScheduleChannels,
       .emit = emitter(EmitPacked),
       .propose = chain},
      {.name = "conv_integer",
       .computes = Is(op::kIntegerConv),
       .features = kTiled | kPacksFilter,
       .schedule = ScheduleBytes,
       .emit = emitter(EmitPacked)},
      {.name = kConvGeneral,
       .computes = IsConv,
       .features = kPrologue,
       .schedule = ScheduleScalar,
       .emit = emitter(EmitElementwise, true)},
      {.name = "roi_align",
       .computes = Is(op::kRoiAlign),
       .features = kOptional,
       .accepts = CanRunRoiAlign,
       .fallback = kHandWrittenRoiAlign,
       .schedule = ScheduleChannels,
       .emit = emitter(EmitRoiAlign)}};
  AddForEach(table, {op::kMaxPool, op::kAvgPool},
             {.features = kPrologue,
              .needs_vectors = PoolNeedsVectors,
              .schedule = SchedulePool,
              .emit = elementwise});
  AddForEach(table, {op::kReduce, op::kSoftmax, op::kGroupNorm},
             {.features = kPrologue,
              .schedule = ScheduleReduction,
              .emit = [cpu](const Schedule& schedule, const Allocator& allocator) {
                return EmitReduction(schedule, allocator, cpu);
              }});
  AddIndexFamilies(table, {emitter(EmitScatter), emitter(EmitCumSum), emitter(EmitGridSample)});
  AddLastRows(table, elementwise, 0);
  return {.name = "the CPU",
          .families = std::move(table),
          .rules = {"integer-convs", "keep-bytes"},
          .register_lanes = cpu.lanes};
}

}  // namespace detfuse::cpu
