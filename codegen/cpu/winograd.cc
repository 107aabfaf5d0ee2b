#include "codegen/cpu/winograd.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace detfuse {
namespace {

// Rounding errors grow with the number of points, and those of two axes multiply.
std::vector<WinogradAxis> AxesFor(int64_t taps, bool alone) {
  if (taps == 1) return {{1, 1}};
  std::vector<WinogradAxis> choices;
  for (int points = 4; points <= (alone ? std::min<int64_t>(taps + 5, 10) : 6); points += 2) {
    if (taps < points)
      choices.push_back({points + 1 - static_cast<int>(taps), static_cast<int>(taps)});
  }
  return choices;
}

// In the time of one vector's multiply-add. Sizes that only a call can tell are taken to be large.
double Cost(const Node& conv, const Cpu& cpu, const std::optional<WinogradTile>& tile) {
  constexpr double kCopy = 2, kTransform = 8, kWeightFromMemory = 8, kRowsInPass = 3;
  const Shape& shape = conv.type.shape;
  const Ints filter = conv.operands[1]->value.shape;
  const auto vectors = [&](int64_t count) { return *CeilDiv(count, cpu.lanes).constant(); };
  double rows = shape[0].constant().value_or(IsConstant({shape[2], shape[3]}) ? 16 : 1), planes = 1;
  for (int i = 0; i < 2; ++i) {
    rows *= CeilDiv(shape[2 + i], tile ? (*tile)[i].outputs : 1)
                .constant()
                .value_or(tile ? 64 / (*tile)[i].outputs : 64);
    planes *= tile ? (*tile)[i].points() : filter[2 + i];
  }
  const double weights = planes * filter[1] * vectors(filter[0]);
  const double moves =
      tile ? kTransform * (vectors(filter[0]) + vectors(filter[1])) : kCopy * vectors(filter[1]);
  return weights *
             (std::ceil(rows / kRowsInPass) * kRowsInPass + kWeightFromMemory * cpu.lanes / 16) +
         rows * planes * moves;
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
  constexpr int64_t kFewestChannels = 16, kMostChannels = 1 << 13;
  constexpr double kLeastGain = 1.2;
  if (!conv.is(op::kConv) || !conv.operands[1]->is(OpKind::kConstant) ||
      conv.get(attr::kGroups) != 1 || conv.get(attr::kStrides) != Ints{1, 1} ||
      conv.get(attr::kDilations) != Ints{1, 1}) {
    return std::nullopt;
  }
  const Ints& filter = conv.operands[1]->value.shape;
  if (std::min(filter[0], filter[1]) < kFewestChannels || filter[1] > kMostChannels)
    return std::nullopt;
  std::optional<WinogradTile> best;
  double least = Cost(conv, cpu, std::nullopt) / kLeastGain;
  for (const WinogradAxis& y : AxesFor(filter[2], filter[3] == 1)) {
    for (const WinogradAxis& x : AxesFor(filter[3], filter[2] == 1)) {
      if (const double cost = Cost(conv, cpu, WinogradTile{y, x}); cost < least) {
        least = cost;
        best = {y, x};
      }
    }
  }
  return best;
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
