#include "codegen/cpu/winograd.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "codegen/families.h"

namespace detfuse {
namespace {

// Rounding errors grow with the number of points, and those of two axes multiply. With a stride,
// more outputs would overflow the registers.
std::vector<WinogradAxis> AxesFor(int64_t taps, int stride, bool alone) {
  if (taps == 1) return {{1, 1, stride}};
  std::vector<WinogradAxis> choices;
  const int64_t longest = (taps - 1) / stride + 1;  // Of the phases.
  for (const int points : {4, 5, 6, 8, 10}) {
    const int64_t outputs = points + 1 - longest;
    if (longest > 1 && outputs > 1 && outputs <= (stride > 1 ? 4 : 6) && (alone || points <= 6))
      choices.push_back({static_cast<int>(outputs), static_cast<int>(taps), stride});
  }
  return choices;
}

// Of the whole batch. A size that only a call can tell is taken to be a middling one.
double TilesOf(const Node& conv, const WinogradTile& tile) {
  const Shape& shape = conv.type.shape;
  double tiles = shape[0].constant().value_or(IsConstant({shape[2], shape[3]}) ? 16 : 1);
  for (const int i : {0, 1})
    tiles *= CountTiles(shape[2 + i].constant().value_or(32), tile[i].outputs);
  return tiles;
}

// In the time of one vector's multiply-add.
double Cost(const Node& conv, const Cpu& cpu, const std::optional<WinogradTile>& tile) {
  // For a vector of a tile's pixel, for one of its products, and for checking a pixel and a tile.
  const double per_pixel = 10 + cpu.lanes / 2.0;
  constexpr double kProduct = 6, kCheckPixel = 4, kCheckTile = 50;
  // For a vector of weights.
  constexpr double kTransformWeight = 6, kFetchWeight = 4;
  constexpr double kRowsInPass = 3;
  const Ints filter = conv.operands[1]->value.shape;
  const auto vectors = [&](int64_t count) { return CountTiles(count, cpu.lanes); };
  const auto [y, x] = tile.value_or(
      WinogradTile{{{1, static_cast<int>(filter[2])}, {1, static_cast<int>(filter[3])}}});
  const double rows = TilesOf(conv, {y, x}), planes = 1.0 * y.pixels() * x.pixels(),
               points = 1.0 * y.points() * x.points();
  const double per_weight =
      tile && !StoresTransformed(conv, *tile)
          ? kTransformWeight * std::max(std::ceil(rows / kTilesPerTransform), 1.0)
          : kFetchWeight * cpu.lanes / 16;
  const double moves = planes * (per_pixel * vectors(filter[1]) + kCheckPixel) +
                       kProduct * points * vectors(filter[0]) + kCheckTile;
  return planes * filter[1] * vectors(filter[0]) *
             (std::ceil(rows / kRowsInPass) * kRowsInPass + per_weight) +
         (tile ? rows * moves : 0);
}

// A multiple of 1/256, such as a whole number or a binomial weight.
bool IsRound(float weight) { return weight * 256 == std::trunc(weight * 256); }

// Whether a filter has only zeros at some tap, or for a channel that another filter reads. A filter
// of nothing but zeros does not count.
bool HasBlindSpot(const Tensor& filter) {
  const int64_t channels = filter.shape[1], taps = filter.strides[1];
  std::vector<bool> first_reads;
  const float* weight = filter.as<float>();
  for (int64_t k = 0; k < filter.shape[0]; ++k) {
    std::vector<bool> reads(channels), at_tap(taps);
    for (int64_t i = 0; i < channels * taps; ++i) {
      if (*weight++ != 0) reads[i / taps] = at_tap[i % taps] = true;
    }
    const int64_t used = std::ranges::count(at_tap, true);
    if (used == 0) continue;
    if (first_reads.empty()) first_reads = reads;
    if (used < taps || reads != first_reads) return true;
  }
  return false;
}

}  // namespace

std::optional<WinogradTile> ChooseWinograd(const Node& conv, const Cpu& cpu) {
  constexpr int64_t kFewestChannels = 8, kMostChannels = 1 << 13, kLongestStride = 2,
                    kMostStridedChannels = 192;
  constexpr double kLeastGain = 1.1;
  if (!conv.is(op::kConv) || !conv.operands[1]->is(OpKind::kConstant) ||
      conv.get(attr::kGroups) != 1 || conv.get(attr::kDilations) != Ints{1, 1}) {
    return std::nullopt;
  }
  const Ints &filter = conv.operands[1]->value.shape, &strides = conv.get(attr::kStrides);
  if (std::ranges::max(strides) > kLongestStride ||
      std::min(filter[0], filter[1]) < kFewestChannels || filter[1] > kMostChannels)
    return std::nullopt;
  // A strided tile has so many pixels that a block of more channels would leave the cache.
  if (std::ranges::max(strides) > 1 && filter[1] > kMostStridedChannels) return std::nullopt;
  std::optional<WinogradTile> best;
  double least = Cost(conv, cpu, std::nullopt) / kLeastGain;
  for (const WinogradAxis& y : AxesFor(filter[2], strides[0], filter[3] == 1)) {
    for (const WinogradAxis& x : AxesFor(filter[3], strides[1], filter[2] == 1)) {
      if (const double cost = Cost(conv, cpu, WinogradTile{y, x}); cost < least) {
        least = cost;
        best = {y, x};
      }
    }
  }
  return best;
}

bool HasManyTiles(const Node& conv, const WinogradTile& tile) { return TilesOf(conv, tile) >= 256; }

bool StoresTransformed(const Node& conv, const WinogradTile& tile) {
  constexpr int64_t kMostFloats = 640 << 10;  // 2.5 MiB.
  const Ints& filter = conv.operands[1]->value.shape;
  return filter[0] * filter[1] * tile[0].pixels() * tile[1].pixels() <= kMostFloats ||
         HasManyTiles(conv, tile);
}

Decision CheckWinogradFilter(const Node& conv) {
  const StatusOr<Tensor> filter = Convert(conv.operands[1]->value, DType::kF32);
  if (!filter.ok()) return Decision::No(filter.status().message());
  const int64_t size = filter->strides[0];
  int wild = 0, sparse = 0, round = 0;
  const int64_t least_blind = std::min(filter->shape[1], filter->strides[1]);
  for (int64_t k = 0; k < filter->shape[0]; ++k) {
    const std::span weights(filter->as<float>() + k * size, size);
    int used = 0;
    for (const float weight : weights) {
      wild |= !(std::abs(weight) < 0x1p40f);
      used += weight != 0;
    }
    sparse |= size - used >= least_blind;
    round |= used > 0 && std::ranges::all_of(weights, IsRound);
  }
  if (wild) return Decision::No("a weight is enormous or not finite");
  if (sparse && HasBlindSpot(*filter))
    return Decision::No("a filter ignores a tap or a channel, which must not reach its result");
  return round ? Decision::No("a filter has only round weights, whose direct sums can be exact")
               : Decision::Yes();
}

}  // namespace detfuse
