#include "codegen/cuda/cost.h"

#include <cmath>

namespace detfuse {
namespace {

// A common GPU of each architecture. The products of halves are those that `mma.sync` reaches.
constexpr CostModel::Gpu kGpus[] = {
    {60, 28, 48 << 10, 0, 64},        {75, 40, 64 << 10, 400, 64},
    {80, 108, 163 << 10, 920, 64},    {86, 84, 99 << 10, 460, 100},
    {89, 128, 99 << 10, 460, 100},    {90, 132, 227 << 10, 1300, 100},
    {100, 148, 227 << 10, 1300, 100}, {120, 170, 99 << 10, 460, 100}};

constexpr double kCyclesInMicrosecond = 1700;
constexpr double kWgmmaProducts = 2048, kSharedBytes = 128, kLoadBytes = 50, kStoreBytes = 32,
                 kDramBytes = 13;
// These are in cycles.
constexpr double kLatency = 700, kLaunch = 3000, kHopperStart = 1500;

// What the epilogue loads and stores for each result. Broadcast operands stay in the cache.
double EpilogueBytes(const Schedule& schedule) {
  const auto of = [](const Section& section) {
    double bytes = 0;
    for (const auto* accesses : {&section.loads, &section.stores}) {
      for (const Access& access : *accesses) {
        if (VariesByPixel(access)) bytes += SizeOf(access.view.dtype);
      }
    }
    return bytes;
  };
  double branch = 0;
  for (const Section& section : schedule.branches) branch = std::max(branch, of(section));
  return of(schedule.body) + branch;
}

// Cycles for the epilogue of a tile, on this many warps: its traffic or its instructions.
double EpilogueCycles(const Schedule& schedule, double results, int warps, int splits) {
  const double instructions = splits > 1 ? 2 : 3 + schedule.body.nodes.size();
  return results * std::max((splits > 1 ? 4 : EpilogueBytes(schedule)) / kStoreBytes,
                            instructions / (16 * warps));
}

}  // namespace

CostModel::CostModel(int arch, const Problem& problem) : problem_(problem), gpu_(kGpus[0]) {
  for (const Gpu& gpu : kGpus) {
    if (gpu.arch <= arch) gpu_ = gpu;
  }
}

double CostModel::Typical(const Dim& count) const {
  return std::max<double>(count.Evaluate(problem_.typical), 1);
}

double CostModel::Waves(double blocks, double resident) const {
  return std::ceil(blocks / gpu_.multiprocessors / resident);
}

// The second kernel. At a size that only a call can tell, a split is left for the tuner to prove.
double CostModel::SplitCycles(int splits) const {
  if (splits == 1) return 0;
  const double bytes =
      Typical(Product(schedule_.shape())) * (4 * splits + EpilogueBytes(schedule_));
  const double cycles = kLaunch + 2 * kLatency + bytes / gpu_.multiprocessors / kStoreBytes;
  return IsConstant(schedule_.shape()) ? cycles : 10 * cycles;
}

// Half of the traffic that may reach DRAM counts as hidden. Only a chain has less of it.
double CostModel::TrafficCycles() const {
  const Type& map = schedule_.anchor->data().type;
  double bytes = Typical(Product(map.shape)) * SizeOf(map.dtype);
  for (const Schedule* conv : {&schedule_, ChainedOf(problem_)}) {
    if (conv) bytes += Typical(Product(conv->shape())) * EpilogueBytes(*conv);
  }
  return bytes / 2 / gpu_.multiprocessors / kDramBytes;
}

double CostModel::Of(const WarpTiling& tiling) const {
  const Gemm gemm(schedule_);
  const double m = tiling.m, n = tiling.n, row = WarpTiling::kRowBytes;
  const double rate = schedule_.family->name == kConvMma
                          ? gpu_.half_products * 2 / gemm.element_bytes
                          : gpu_.float_products;
  const double copies = (m + n) * row / (schedule_.load_lanes * gemm.element_bytes);
  const double step = std::max({m * n * row / gemm.element_bytes / rate,
                                (4 * (tiling.warp_m + tiling.warp_n) + m + n) * row / kSharedBytes,
                                (m + n) * row / kLoadBytes}) +
                      copies / 16 + (gemm.copies_pixels ? 0 : 4 * m);
  const double wait = gemm.copies_pixels ? kLatency / (tiling.ring_size - 1) : kLatency;
  const double steps = tiling.Steps(gemm, schedule_.load_lanes),
               blocks = Typical(tiling.Blocks(gemm));
  const double epilogue =
      EpilogueCycles(schedule_, m * std::min<double>(n, gemm.filters), 4, tiling.splits);
  const double resident = std::clamp<int>(gpu_.shared_bytes / tiling.shared_bytes(), 1,
                                          tiling.Resident(gemm, schedule_.load_lanes));
  const double busy = Waves(blocks, 1) * (steps * step + epilogue);
  const double waiting =
      Waves(blocks, resident) * (2 * kLatency + steps * std::max(step, wait) + epilogue);
  return (kLaunch + std::max(busy, waiting) + TrafficCycles() + SplitCycles(tiling.splits)) /
         kCyclesInMicrosecond;
}

double CostModel::Of(const WarpgroupTiling& tiling) const {
  const Gemm gemm(schedule_);
  const double m = tiling.m(), n = tiling.n, row = tiling.row_bytes;
  const int warps = tiling.take_turns ? 4 : 8;
  const double step = std::max({m * n * tiling.row_channels() / kWgmmaProducts,
                                (m / 64 * (64 + n) + m + n) * row / kSharedBytes,
                                (m + n) * row / kLoadBytes, kLatency / (tiling.ring_size - 1)}) +
                      (tiling.take_turns ? 30 : 15);
  double products = tiling.Steps(gemm) * step, start = kLaunch + kHopperStart + 2 * kLatency;
  double epilogue =
      EpilogueCycles(schedule_, m * std::min<double>(n, gemm.filters), warps, tiling.splits);
  if (const Schedule* chained = ChainedOf(problem_)) {
    const Gemm second(*chained);
    products += m * tiling.ChainBytes(second) / 2 / kWgmmaProducts;
    start += tiling.ChainBytes(second) / kLoadBytes;
    // The first epilogue moves only two results at a time.
    epilogue = 1.5 * epilogue + EpilogueCycles(*chained, m * second.filters, warps, 1);
  }
  const double tile =
      tiling.take_turns ? std::max(products, (products + epilogue) / 2) : products + epilogue;
  const double cycles =
      start + (Waves(Typical(tiling.Tiles(gemm)), 1) - 1) * tile + products + epilogue;
  return (cycles + TrafficCycles() + SplitCycles(tiling.splits)) / kCyclesInMicrosecond;
}

// Instructions bound it: loads and conversions, which pixels share, and products, which they do
// not.
double CostModel::OfDepthwise(int pixels) const {
  const auto [down, across] = WindowOf(*schedule_.anchor);
  const Shape& shape = schedule_.shape();
  const double lanes = schedule_.load_lanes, taps = Typical(across.taps);
  const double columns =
      std::min(pixels * taps, (pixels - 1) * across.stride + (taps - 1) * across.dilation + 1);
  const double instructions =
      60 + 40 * pixels +
      Typical(down.taps) * ((columns + taps) * (lanes + 6) + pixels * taps * lanes);
  const double warps = Typical(shape[0] * CeilDiv(shape[1], schedule_.load_lanes) * shape[2] *
                               CeilDiv(shape[3], pixels)) /
                       32;
  return (kLaunch + instructions * std::max(warps / 4 / gpu_.multiprocessors, 4.0)) /
         kCyclesInMicrosecond;
}

}  // namespace detfuse
