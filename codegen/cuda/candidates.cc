// The ways in which a GPU can compute a conv.
#include "codegen/cuda/cost.h"
#include "codegen/cuda/emit.h"

namespace detfuse {
namespace {

class Proposer {
 public:
  Proposer(int arch, const Problem& problem) : arch_(arch), problem_(problem) {}

  std::vector<Candidate> Take() && { return std::move(candidates_); }

  void Warps() {
    constexpr WarpTiling kTilings[] = {{128, 128, 64, 64}, {128, 64, 64, 32}, {64, 128, 32, 64},
                                       {64, 64, 32, 32},   {128, 32, 32, 32}, {64, 32, 16, 32},
                                       {128, 16, 32, 16}};
    constexpr int kDeepRing = 8;
    for (WarpTiling tiling : kTilings) {
      if (!Suits(tiling)) continue;
      const int64_t steps = tiling.Steps(gemm_, schedule_.load_lanes);
      // Older GPUs have less shared memory and no `cp.async`.
      tiling.ring_size = arch_ >= 80 ? 4 : 3;
      // A block that has its multiprocessor to itself can only hide latency with its ring.
      if (arch_ >= 80 && gemm_.copies_pixels && tiling.m + tiling.n <= 128 && steps >= kDeepRing &&
          cost_.Few(CeilDiv(tiling.Blocks(gemm_), 2))) {
        tiling.ring_size = kDeepRing;
      }
      for (const int splits : SplitsFor(tiling.Blocks(gemm_), steps)) {
        tiling.splits = splits;
        Add(Cat(schedule_.family->name == kConvMma ? "mma-" : "fma-", tiling.m, "x", tiling.n),
            tiling, false, std::bind_front(EmitGemm, std::cref(schedule_), tiling));
      }
    }
  }

  void Warpgroups() {
    if (!WgmmaApplies()) return;
    std::set<int> widths;
    for (const int limit : {256, 128, 64}) {
      if (gemm_.filters <= limit || !chained_) widths.insert(EvenTile(gemm_.filters, limit, 32));
    }
    const bool loads_a_map = std::ranges::any_of(schedule_.body.loads, VariesByPixel);
    for (const int n : widths) {
      for (const int group_m : {128, 64}) {
        if (group_m * n > 64 * 256) continue;  // That is 128 sums for each thread.
        // A wide row of a residual would not leave the registers that taking turns needs.
        if (n <= 192 || !loads_a_map) AddWarpgroups({group_m, n, true});
        AddWarpgroups({group_m, n, false});
      }
    }
  }

 private:
  bool Suits(const WarpTiling& tiling) const {
    // Narrow copies and computed pixels need registers for more rows, which leaves fewer for sums.
    const int copy_bytes = schedule_.load_lanes * gemm_.element_bytes;
    if (tiling.n >= 2 * std::max<int64_t>(gemm_.filters, 9)) return false;
    if (tiling.n <= 32) return gemm_.filters <= tiling.n || (tiling.m == 64 && gemm_.copies_pixels);
    if (tiling.n == 128 && copy_bytes < 16) return false;
    if (tiling.m == 64) return true;
    return gemm_.copies_pixels && copy_bytes >= 8 &&
           (tiling.n == 64 || schedule_.family->name == kConvMma);
  }

  // 1, and while the GPU is half idle, each count that leaves a split enough steps.
  std::vector<int> SplitsFor(const Dim& blocks, int64_t steps) const {
    constexpr int kFewestSteps = 4;
    std::vector<int> counts = {1};
    if (chained_ || gemm_.groups > 1 || !schedule_.allows_guard ||
        problem_.choices.Excludes(*schedule_.anchor)) {
      return counts;
    }
    for (const int count : {2, 3, 4, 6, 8, 9, 16}) {
      if (steps >= int64_t{kFewestSteps} * count && cost_.Few(CeilDiv(blocks * count, 2)))
        counts.push_back(count);
    }
    if (counts.size() > 1 && !problem_.choices.Allows("split-k", *schedule_.anchor)) return {1};
    return counts;
  }

  bool WgmmaApplies() const {
    Decision decision = CheckWgmma(schedule_, false);
    if (decision && chained_) decision = CheckWgmma(*chained_, true);
    if (decision && !problem_.choices.Allows("conv_wgmma", *schedule_.anchor))
      decision = Decision::No("it is disabled");
    if (!decision)
      problem_.refusals.emplace_back("conv_wgmma", Nodes{schedule_.anchor}, decision.reason());
    return static_cast<bool>(decision);
  }

  void AddWarpgroups(WarpgroupTiling tiling) {
    constexpr int kSmallestRing = 3, kLargestRing = 8;
    // Half rows, where whole ones would be mostly padding.
    if (CountTiles(gemm_.depth, 32) * 5 <= CountTiles(gemm_.depth, 64) * 2 * 4)
      tiling.row_bytes = 64;
    int64_t room = WarpgroupTiling::kSharedBytes - WarpgroupTiling::kBarrierBytes;
    if (chained_) {
      const Gemm second(*chained_);
      tiling.chain_n = EvenTile(second.filters, 64 * 128 / tiling.group_m, 32);
      room -= tiling.ChainBytes(second);
    }
    tiling.ring_size = std::min<int64_t>(room / tiling.slot_bytes(), kLargestRing);
    if (tiling.ring_size < kSmallestRing) return;
    const int64_t steps = tiling.Steps(gemm_);
    for (const int splits : SplitsFor(tiling.Tiles(gemm_), steps)) {
      if (steps % splits != 0) continue;
      tiling.splits = splits;
      Add(Cat(chained_ ? "chain-" : "wgmma-", tiling.m(), "x", tiling.n,
              tiling.take_turns ? "-turns" : ""),
          tiling, true, std::bind_front(EmitWgmma, std::cref(schedule_), chained_, tiling));
    }
  }

  template <class Tiling, class Emit>
  void Add(const std::string& name, const Tiling& tiling, bool unproven, Emit emit) {
    const auto kernels_of = [&schedule = schedule_, emit,
                             count = tiling.splits](const Allocator& allocator) {
      if (count == 1) return std::vector{emit(Splits())};
      const Shape& shape = schedule.shape();
      const Splits splits{count, allocator.scratch(Splits::Strides(shape)[0] * shape[0] * count)};
      std::vector kernels = {emit(splits), EmitSplitSum(schedule, splits)};
      Decision fits = Decision::Yes();
      fits.Require(
          {"the number of images", shape[0], Condition::Relation::kAtMost, kMaxExtent / count});
      kernels[1].guard = fits.guard();
      return kernels;
    };
    candidates_.push_back({tiling.splits == 1 ? name : Cat(name, "-split", tiling.splits),
                           cost_.Of(tiling), unproven, kernels_of});
  }

  int arch_;
  const Problem& problem_;
  const Schedule& schedule_ = problem_.schedule;
  const Schedule* chained_ = ChainedOf(problem_);
  const Gemm gemm_{schedule_};
  const CostModel cost_{arch_, problem_};
  std::vector<Candidate> candidates_;
};

// Whether the only later stage is a 1x1 conv on a result of the first, pixel for pixel.
bool ChainsPixelForPixel(const Problem& problem) {
  const Node& conv = *problem.chained[0].anchor;
  const auto one_pixel = [](const WindowAxis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && axis.far_pad == 0;
  };
  return problem.chained.size() == 1 && conv.is(op::kConv) && problem.schedule.branches.empty() &&
         conv.data().type.shape == problem.schedule.shape() &&
         std::ranges::all_of(WindowOf(conv), one_pixel);
}

}  // namespace

std::vector<Candidate> ProposeGemms(int arch, bool hopper, const Problem& problem) {
  if (!problem.chained.empty() && !ChainsPixelForPixel(problem)) return {};
  Proposer proposer(arch, problem);
  if (problem.chained.empty()) proposer.Warps();
  if (hopper && problem.schedule.allows_guard) proposer.Warpgroups();
  return std::move(proposer).Take();
}

std::vector<Candidate> ProposeDepthwise(int arch, const Problem& problem) {
  constexpr int kMaxColumns = 12;  // They are held in registers.
  const Schedule& schedule = problem.schedule;
  const WindowAxis across = WindowOf(*schedule.anchor)[1];
  if (schedule.load_lanes == 1 || !across.taps.constant()) return {};
  std::vector<Candidate> candidates;
  for (const int pixels : {1, 2, 4}) {
    const int64_t reach = (across.taps.Evaluate({}) - 1) * across.dilation;
    if (pixels > 1 && (pixels - 1) * across.stride + reach >= kMaxColumns) break;
    const auto emit = [&schedule, pixels](const Allocator&) {
      return std::vector{pixels == 1 ? EmitElementwise(schedule)
                                     : EmitDepthwiseRows(schedule, pixels)};
    };
    candidates.push_back(
        {Cat("row-", pixels), CostModel(arch, problem).OfDepthwise(pixels), false, emit});
  }
  return candidates;
}

}  // namespace detfuse
