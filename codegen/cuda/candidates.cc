#include "codegen/cuda/candidates.h"

#include "codegen/cuda/cost.h"
#include "codegen/cuda/emit.h"

namespace detfuse {
namespace {

class Proposer {
 public:
  Proposer(int arch, const Problem& problem)
      : arch_(arch), problem_(problem), schedule_(problem.schedule), cost_(arch, problem) {}

  std::vector<Candidate> Take() && { return std::move(candidates_); }

  void Depthwise() {
    constexpr int kMaxColumns = 12;  // They are held in registers.
    const WindowAxis across = WindowOf(*schedule_.anchor)[1];
    if (schedule_.load_lanes == 1 || !across.taps.constant()) return;
    for (const int pixels : {1, 2, 4}) {
      const int64_t reach = (across.taps.Evaluate({}) - 1) * across.dilation;
      if (pixels > 1 && (pixels - 1) * across.stride + reach >= kMaxColumns) break;
      const auto kernels_of = [&schedule = schedule_, pixels](const Allocator&) {
        return std::vector{pixels == 1 ? EmitElementwise(schedule)
                                       : EmitDepthwiseRows(schedule, pixels)};
      };
      candidates_.push_back({Cat("row-", pixels), cost_.OfDepthwise(pixels), false, kernels_of});
    }
  }

  void Warps() {
    constexpr WarpTiling kTilings[] = {{128, 128, 64, 64}, {128, 64, 64, 32}, {64, 128, 32, 64},
                                       {64, 64, 32, 32},   {128, 32, 32, 32}, {64, 32, 16, 32},
                                       {128, 16, 32, 16}};
    constexpr int kDeepRing = 8;
    const Gemm gemm(schedule_);
    for (WarpTiling tiling : kTilings) {
      if (!Suits(tiling, gemm)) continue;
      const int64_t steps = tiling.Steps(gemm, schedule_.load_lanes);
      // Older GPUs have less shared memory and no `cp.async`.
      tiling.ring_size = arch_ >= 80 ? 4 : 3;
      // A block that has its multiprocessor to itself can only hide latency with its ring.
      if (arch_ >= 80 && gemm.copies_pixels && tiling.m + tiling.n <= 128 && steps >= kDeepRing &&
          cost_.Few(CeilDiv(tiling.Blocks(gemm), 2))) {
        tiling.ring_size = kDeepRing;
      }
      for (const int splits : SplitsFor(gemm, tiling.Blocks(gemm), steps)) {
        tiling.splits = splits;
        Add(Cat(schedule_.family->name == kConvMma ? "mma-" : "fma-", tiling.m, "x", tiling.n),
            tiling, false, [&schedule = schedule_, tiling](const Splits& sums) {
              return EmitGemm(schedule, tiling, sums);
            });
      }
    }
  }

  void Warpgroups() {
    if (!WgmmaApplies()) return;
    const Gemm gemm(schedule_);
    // Tiles of about equal width, each of which is the narrowest for its count.
    std::set<int> widths;
    for (const int limit : {256, 128, 64}) {
      const int64_t across = CountTiles(gemm.filters, limit);
      if (across == 1 || !ChainedOf(problem_))
        widths.insert(CountTiles(CountTiles(gemm.filters, across), 32) * 32);
    }
    for (const int n : widths) {
      for (const int group_m : {128, 64}) {
        if (group_m * n > 64 * 256) continue;  // That is 128 sums for each thread.
        // A wide row of a residual would not leave the registers that taking turns needs.
        if (n <= 192 || !LoadsAMap()) AddWarpgroups({group_m, n, true}, gemm);
        AddWarpgroups({group_m, n, false}, gemm);
      }
    }
  }

 private:
  bool Suits(const WarpTiling& tiling, const Gemm& gemm) const {
    // Narrow copies and computed pixels need registers for more rows, which leaves fewer for sums.
    const int copy_bytes = schedule_.load_lanes * gemm.element_bytes;
    if (tiling.n >= 2 * std::max<int64_t>(gemm.filters, 9)) return false;
    if (tiling.n <= 32) return gemm.filters <= tiling.n || (tiling.m == 64 && gemm.copies_pixels);
    if (tiling.n == 128 && copy_bytes < 16) return false;
    if (tiling.m == 64) return true;
    return gemm.copies_pixels && copy_bytes >= 8 &&
           (tiling.n == 64 || schedule_.family->name == kConvMma);
  }

  // 1, and while the GPU is half idle, each count that leaves a split enough steps.
  std::vector<int> SplitsFor(const Gemm& gemm, const Dim& blocks, int64_t steps) const {
    constexpr int kFewestSteps = 4;
    std::vector<int> counts = {1};
    if (ChainedOf(problem_) || gemm.groups > 1 || !schedule_.allows_guard ||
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

  bool LoadsAMap() const { return std::ranges::any_of(schedule_.body.loads, VariesByPixel); }

  bool WgmmaApplies() const {
    Decision decision = CheckWgmma(schedule_, false);
    if (decision && ChainedOf(problem_)) decision = CheckWgmma(*ChainedOf(problem_), true);
    if (decision && !problem_.choices.Allows("conv_wgmma", *schedule_.anchor))
      decision = Decision::No("it is disabled");
    if (!decision)
      problem_.refusals.emplace_back("conv_wgmma", Nodes{schedule_.anchor}, decision.reason());
    return static_cast<bool>(decision);
  }

  void AddWarpgroups(WarpgroupTiling tiling, const Gemm& gemm) {
    constexpr int kSmallestRing = 3, kLargestRing = 8;
    // Half rows, where whole ones would be mostly padding.
    if (CountTiles(gemm.depth, 32) * 5 <= CountTiles(gemm.depth, 64) * 2 * 4) tiling.row_bytes = 64;
    int64_t room = WarpgroupTiling::kSharedBytes - WarpgroupTiling::kBarrierBytes;
    if (ChainedOf(problem_)) {
      const Gemm second(*ChainedOf(problem_));
      const int64_t across = CountTiles(second.filters, 64 * 128 / tiling.group_m);
      tiling.chain_n = CountTiles(CountTiles(second.filters, across), 32) * 32;
      room -= tiling.ChainBytes(second);
    }
    tiling.ring_size = std::min<int64_t>(room / tiling.slot_bytes(), kLargestRing);
    if (tiling.ring_size < kSmallestRing) return;
    const int64_t steps = tiling.Steps(gemm);
    for (const int splits : SplitsFor(gemm, tiling.Tiles(gemm), steps)) {
      if (steps % splits != 0) continue;
      tiling.splits = splits;
      Add(Cat(ChainedOf(problem_) ? "chain-" : "wgmma-", tiling.m(), "x", tiling.n,
              tiling.take_turns ? "-turns" : ""),
          tiling, true,
          [&schedule = schedule_, chained = ChainedOf(problem_), tiling](const Splits& sums) {
            return EmitWgmma(schedule, chained, tiling, sums);
          });
    }
  }

  template <class Tiling, class Emit>
  void Add(const std::string& name, const Tiling& tiling, bool unproven, Emit emit) {
    const auto kernels_of = [&schedule = schedule_, emit,
                             count = tiling.splits](const Allocator& allocator) {
      if (count == 1) return std::vector{emit({})};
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
  const Schedule& schedule_;
  CostModel cost_;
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
  Proposer proposer(arch, problem);
  proposer.Depthwise();
  return std::move(proposer).Take();
}

}  // namespace detfuse
