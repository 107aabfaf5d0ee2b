// No op is unsafe in itself: `x * sigmoid(x)` and `x / norm(x)` are as small as a map, and `x * x`
// is not. So a few samples stand in for each tensor, and the ops' own formulas are evaluated on
// those, for maps of four scales.
#include "passes/analysis/ranges.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "ops/indexing.h"
#include "ops/interpreter.h"
#include "ops/ops.h"
#include "runtime/random.h"

namespace detfuse {
namespace {

// The largest magnitude of a usual map, of one that dwarfs any bias, of one that barely fits, and
// of a faint one.
constexpr float kScales[] = {16, 0x1p10f, 0x1p15f, 0x1p-8f};
constexpr int kCount = 128;  // Of the samples for each scale.
constexpr float kUnknownExtent = 1024;

using Samples = std::array<float, std::size(kScales) * kCount>;

template <class Make>
Samples Generate(const Make& make) {
  Samples samples;
  for (int i = 0; i < std::ssize(samples); ++i) samples[i] = make(i);
  return samples;
}

bool IsLarge(int i) { return i / kCount == 2; }
int Next(int i, int step = 1) { return i - i % kCount + (i + step) % kCount; }

Tensor AsTensor(Samples& samples) {
  return {DType::kF32, {std::ssize(samples)}, {1}, reinterpret_cast<std::byte*>(samples.data())};
}

float Largest(std::span<const float> values) {
  float largest = 0;
  for (const float x : values) largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
  return largest;
}

// A value may leave the range by a constant gain, since the model's real maps then are not so large
// or so faint. One that a clamp stops, or that grows faster than its map, may not.
bool Fits(const Samples& samples) {
  const auto at = [&](size_t scale) {
    return Largest(std::span(samples).subspan(scale * kCount, kCount));
  };
  // It is 1 for a constant gain. The bounds on it leave room for a gate that opens.
  const auto growth = [&](size_t from, size_t to) {
    return at(to) / at(from) * (kScales[from] / kScales[to]);
  };
  const float usual = at(0), large = at(2), faint = at(3);
  const bool vanishes = (usual > 0 && std::min(usual, large) < kLeastHalf) ||
                        (faint > 0 && faint < kLeastHalf && growth(3, 0) > 64);
  const bool linear = growth(0, 1) <= 4 && growth(1, 2) <= 4 && growth(1, 2) >= 0.25;
  return !vanishes && usual <= kLargestHalf && (large <= kLargestHalf || linear);
}

// Of both signs. Many are near the largest, and some are near 0.
Samples RandomMap(uint64_t seed, float gain = 1) {
  Samples uniform;
  FillRandom(AsTensor(uniform), seed, -1, 1);
  return Generate([&](int i) {
    const float u = uniform[i % kCount];
    return std::copysign(std::exp2(-24 * std::abs(u * u * u)), u) * gain * kScales[i / kCount];
  });
}

Samples OfConstant(const Tensor& value) {
  if (value.size() == 0) return {};
  return Generate([&](int i) {
    int64_t offset = 0, place = i % kCount * value.size() / kCount;
    for (int axis = value.rank() - 1; axis >= 0; place /= value.shape[axis--])
      offset += place % value.shape[axis] * value.strides[axis];
    return VisitDType(value.dtype,
                      [&]<class T>(T) { return static_cast<float>(value.as<T>()[offset]); });
  });
}

// A window holds its own sample, so that a value divided by its norm stays bounded.
Samples Averaged(const Samples& x) {
  return Generate([&](int i) { return x[i] / 2 + x[Next(i)] / 2; });
}

float Larger(float a, float b) { return std::abs(b) > std::abs(a) ? b : a; }

float RowLength(const Node& node) {
  const std::optional<int64_t> length = Product(RowExtents(node)).constant();
  return length ? std::max<int64_t>(*length, 1) : kUnknownExtent;
}

const Node& BehindViews(const Node& node) {
  const Node* at = &node;
  while (at->keeps_type()) at = &at->data();
  return *at;
}

class Prober {
 public:
  NodeSet Run(const Graph& graph) && {
    NodeMap<int> uses = graph.CountUses();
    for (const Node& node : graph.nodes) {
      ++seed_;
      const Samples samples = Sample(node);
      if (node.is(OpKind::kConstant) ? !SuitsHalf(LargestMagnitude(node.value))
                                     : node.computed() && !Fits(samples))
        outside_.insert(&node);
      samples_[&node] = samples;
      for (const Node* operand : node.operands) {
        if (--uses[operand] == 0) samples_.erase(operand);
      }
    }
    return std::move(outside_);
  }

 private:
  Samples Sample(const Node& node) {
    if (node.is(OpKind::kConstant)) return OfConstant(node.value);
    if (node.is(OpKind::kInput)) {
      const Samples map = RandomMap(seed_);
      if (IsFloat(node.type.dtype)) return map;
      if (node.type.dtype == DType::kBool) return Generate([&](int i) { return map[i] > 0; });
      return Generate(
          [&](int i) { return std::ceil(std::abs(map[i % kCount]) * 255 / kScales[0]); });
    }
    if (node.operands.empty()) return Generate([](int) { return kUnknownExtent; });
    if (node.is(OpKind::kPointwise)) return OfFormula(node);
    if (node.has(kMultiplies)) return OfProduct(node);

    Samples x = samples_.at(&node.data());
    const ReduceMode mode = node.is(op::kReduce) ? node.get(attr::kReduceMode) : ReduceMode::kMax;
    if (node.is(op::kAvgPool) || mode == ReduceMode::kMean) return Averaged(x);
    if (mode == ReduceMode::kSum) {
      const float length = RowLength(node);
      return Generate(
          [&, mean = Averaged(x)](int i) { return mean[i] * (IsLarge(i) ? length : 1); });
    }
    if (node.is(op::kMaxPool, op::kReduce))
      return Generate([&](int i) { return Larger(x[i], x[Next(i)]); });
    if (node.is(op::kSoftmax))
      return Generate([length = RowLength(node)](int i) { return IsLarge(i) ? 1 / length : 1; });
    if (node.is(op::kGroupNorm)) {
      return Generate([map = RandomMap(seed_)](int i) { return map[i % kCount] / 4; });
    }
    if (node.is(op::kCumSum)) {
      const float length =
          node.type.shape[node.get(attr::kAxis)].constant().value_or(kUnknownExtent);
      return Generate([&](int i) { return x[i] * length; });
    }
    if (node.is(op::kScatter))
      std::ranges::transform(x, samples_.at(node.operands[1]), x.begin(), Larger);
    if (node.is(op::kGather, op::kGridSample, op::kScatter)) return x;
    if (node.is(op::kSlice, op::kTakeChannels))  // Two parts of one map differ.
      return Generate([&](int i) { return x[Next(i, seed_ % (kCount - 1) + 1)]; });
    for (const Node* other : std::span(node.operands).subspan(node.op->data_operand + 1)) {
      if (node.is(op::kConcat) || other->type.rank() == 4)
        std::ranges::transform(x, samples_.at(other), x.begin(), Larger);
    }
    return x;
  }

  Samples OfFormula(const Node& node) {
    if (node.op->formula->kind == Formula::Kind::kOperand) return samples_.at(node.operands[0]);
    Samples ones = Generate([](int) { return 1; });  // For a norm's weights that are not known.
    Node vector{.type = {DType::kF32, {std::ssize(ones)}}};
    Node row{.op = node.op, .type = {DType::kF32, {1, std::ssize(ones)}}};
    std::vector<Tensor> operands;
    for (const Node* operand : node.operands) {
      const bool unknown = IsPerChannel(node, operands.size()) && !operand->is(OpKind::kConstant);
      operands.push_back(AsTensor(unknown ? ones : samples_.at(operand)));
      row.operands.push_back(&vector);
    }
    const StatusOr<Tensor> result = EvaluateOn(row, std::move(operands));
    return Generate([&](int i) { return result.ok() ? result->as<float>()[i] : 0; });
  }

  // Weights make a new map of one that fits. Of one that does not, they may well take an average.
  Samples OfProduct(const Node& node) {
    const Node &map = *node.operands[0], &filter = *node.operands[1];
    const Samples &x = samples_.at(&map), &y = samples_.at(&filter);
    const Node& weights = BehindViews(filter);
    if (GrowsWithMaps(y) && !weights.is(OpKind::kInput) && GrowsWithMaps(x))
      return Averaged(Generate([&](int i) { return x[i] * y[i]; }));
    const bool scales = weights.is(OpKind::kConstant) && outside_.contains(&weights);
    const float gain = scales ? LargestMagnitude(weights.value) : 1;
    if (Fits(x)) return RandomMap(seed_, gain);
    return Generate([&, mean = Averaged(x)](int i) { return mean[i] * gain; });
  }

  static bool GrowsWithMaps(const Samples& samples) {
    return !std::equal(samples.begin(), samples.begin() + kCount, samples.end() - kCount);
  }

  NodeMap<Samples> samples_;
  NodeSet outside_;
  uint64_t seed_ = 0;
};

}  // namespace

float LargestMagnitude(const Tensor& tensor) {
  const StatusOr<Tensor> floats = Convert(tensor, DType::kF32);
  return floats.ok() ? Largest(std::span(floats->as<float>(), floats->size())) : 0;
}

NodeSet FindOutOfRange(const Graph& graph) { return Prober().Run(graph); }

}  // namespace detfuse
