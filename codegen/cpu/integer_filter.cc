#include "codegen/cpu/integer_filter.h"

#include "base/parallel.h"

namespace detfuse::cpu {
namespace {

class Weights {
 public:
  explicit Weights(const Node& conv) : filter_(conv.operands[1]->value) {
    if (conv.operands.size() > 3) zeros_ = conv.operands[3]->value;
  }

  int64_t filters() const { return filter_.shape[0]; }
  int64_t depth() const { return filter_.size() / filters(); }

  // Those of one filter less its zero point, by tap and then by channel.
  void Read(int64_t k, int16_t* to) const {
    filter_.dtype == DType::kI8 ? ReadAs<int8_t>(k, to) : ReadAs<uint8_t>(k, to);
  }

 private:
  template <class T>
  void ReadAs(int64_t k, int16_t* to) const {
    const T zero = zeros_ ? zeros_->as<T>()[k * zeros_->strides[0]] : 0;
    const Ints &shape = filter_.shape, &strides = filter_.strides;
    const int64_t channels = shape[1], step = strides[1];
    for (int64_t tap = 0; tap < shape[2] * shape[3]; ++tap) {
      const T* from = filter_.as<T>() + k * strides[0] + tap / shape[3] * strides[2] +
                      tap % shape[3] * strides[3];
      for (int64_t c = 0; c < channels; ++c) *to++ = from[c * step] - zero;
    }
  }

  Tensor filter_;
  std::optional<Tensor> zeros_;
};

// Whether the products of these weights with any bytes have a sum that fits in 16 bits.
bool FitsShort(std::initializer_list<int> weights) {
  int sum = 0, sizes = 0;
  for (const int weight : weights) {
    sum += weight;
    sizes += std::abs(weight);
  }
  return (std::abs(sum) + sizes) / 2 * UINT8_MAX <= INT16_MAX;
}

// Of the eight weights of two steps.
bool CanPair(const int16_t* w) {
  return FitsShort({w[0], w[1], w[4], w[5]}) && FitsShort({w[2], w[3], w[6], w[7]});
}

// The second of two steps that some filter cannot pair is taken alone, after the others.
void MoveStrays(const std::vector<bool>& unfit, int64_t words, int64_t width, int32_t* panel) {
  int32_t* count = panel + (words + 1) * width;
  for (int32_t step = 1; step < words; step += 2) {
    if (!unfit[step / 2]) continue;
    int32_t* stray = count + 1 + (*count)++ * (width + 1);
    *stray = step;
    std::swap_ranges(stray + 1, stray + 1 + width, panel + step * width);
  }
}

template <class T>
void PackPanel(const Weights& weights, const IntegerPlan& plan, int64_t first, int64_t count,
               int64_t width, int32_t* panel) {
  constexpr int kEach = sizeof(int32_t) / sizeof(T);
  const int64_t depth = weights.depth(), words = CountTiles(depth, kEach);
  std::fill_n(panel, (words + plan.ExtraRows(words, width)) * width, 0);
  std::vector<int16_t> row(words * kEach);
  std::vector<bool> unfit(plan.word == Word::kPairedBytes ? words / 2 : 0);
  for (int64_t k = 0; k < count; ++k) {
    weights.Read(first + k, row.data());
    panel[words * width + k] = std::accumulate(row.begin(), row.end(), 0);
    for (size_t i = 0; i < unfit.size(); ++i) unfit[i] = unfit[i] || !CanPair(&row[8 * i]);
    if (plan.offset) {
      const int lack = *std::min_element(row.begin(), row.begin() + depth) - INT8_MIN;
      for (int64_t i = 0; i < depth; ++i) row[i] -= lack;
      panel[(words + 1) * width + k] = lack;
    }
    for (int64_t w = 0; w < words; ++w) {
      std::array<T, kEach> word{};
      for (int i = 0; i < kEach; ++i) word[i] = static_cast<T>(row[w * kEach + i]);
      panel[w * width + k] = std::bit_cast<int32_t>(word);
    }
  }
  if (!unfit.empty()) MoveStrays(unfit, words, width, panel);
}

}  // namespace

IntegerPlan PlanIntegers(const Node& conv, const Cpu& cpu) {
  if (cpu.lanes == 4) return {Word::kShorts};
  const bool vnni = cpu.has_vnni();
  if (vnni && conv.operands.size() == 3 && conv.operands[1]->type.dtype == DType::kI8)
    return {Word::kBytes};
  const Weights weights(conv);
  std::vector<int16_t> row(CountTiles(weights.depth(), 2) * 2);
  int64_t unfit = 0;
  for (int64_t k = 0; k < weights.filters(); ++k) {
    weights.Read(k, row.data());
    for (size_t i = 0; i < row.size(); i += 2) {
      const auto [low, high] = std::minmax(row[i], row[i + 1]);
      if (low < INT8_MIN || high > INT8_MAX) return {vnni ? Word::kBytes : Word::kShorts, vnni};
      // Without VNNI, the sum of two neighbouring products saturates at 16 bits.
      if (!vnni && !FitsShort({low, high})) return {Word::kShorts};
    }
    for (size_t i = 0; i + 8 <= row.size(); i += 8) unfit += CanPair(&row[i]) ? 0 : 1;
  }
  // Two steps take three multiplications in place of four, and a stray two more. One filter makes a
  // stray of the step for a whole panel.
  const int64_t pairs = weights.filters() * (weights.depth() / 8);
  return {!vnni && 2 * unfit * 2 * cpu.lanes < pairs ? Word::kPairedBytes : Word::kBytes};
}

Dim PlaceIntegerFilter(const Code& code, const IntegerPlan& plan, int64_t width) {
  const Node& conv = *code.schedule.anchor;
  const Weights weights(conv);
  const int64_t groups = conv.get(attr::kGroups), filters = weights.filters() / groups;
  const int64_t panels = CountTiles(filters, width),
                words = CountTiles(weights.depth(), ElementsIn(plan.word)),
                size = (words + plan.ExtraRows(words, width)) * width;
  const auto pack = plan.word == Word::kShorts ? PackPanel<int16_t> : PackPanel<int8_t>;
  return code.allocator.constants(
      conv, "integer", groups * panels * size, [=](std::byte* to, int threads) {
        ParallelFor(groups * panels, threads, [&](int64_t i) {
          const int64_t first = i % panels * width;
          pack(weights, plan, i / panels * filters + first, std::min(width, filters - first), width,
               reinterpret_cast<int32_t*>(to) + i * size);
        });
      });
}

}  // namespace detfuse::cpu
