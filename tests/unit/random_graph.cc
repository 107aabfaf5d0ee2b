#include "tests/unit/random_graph.h"

#include <cmath>
#include <random>

#include "ir/builder.h"
#include "ir/verifier.h"
#include "ops/ops.h"
#include "runtime/random.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {}

  RandomGraph Run(int steps) && {
    const Shape shape = {Extent("n", 2), Channels(), Extent("h", Pick<int>({4, 7, 8})),
                         Extent("w", Pick<int>({5, 8}))};
    maps_ = {Input("x", shape), Input("other", shape)};
    boxes_ = Must(builder_.Input("boxes", {DType::kF32, {Extent("rois", Pick<int>({1, 3})), 4}}));
    batch_ = Must(builder_.Input("batch", {DType::kI64, {boxes_->type.shape[0]}}));
    for (int step = 0; step < steps; ++step) {
      // A step whose shapes do not fit is dropped.
      const size_t before = result_.graph.nodes.size();
      if (const StatusOr<Node*> node = Step(*Recent()); node.ok() && Runs(**node)) {
        maps_.push_back(*node);
      } else {
        result_.graph.nodes.resize(before);
      }
    }
    // Most values that nothing reads are outputs, and so are a few others.
    std::vector<Output>& outputs = result_.graph.outputs = {{"y", maps_.back()}};
    NodeMap<int> uses = result_.graph.CountUses();
    for (Node* map : maps_) {
      if (Below(10) < (uses[map] == 0 && !map->is(OpKind::kInput) ? 8 : 1))
        outputs.push_back({Cat("y", outputs.size()), map});
    }
    return std::move(result_);
  }

 private:
  int64_t Below(int64_t limit) { return random_() % limit; }
  template <class T>
  T Pick(const std::vector<T>& choices) {
    return choices[Below(choices.size())];
  }
  int64_t Channels() { return Pick<int>({1, 2, 3, 4, 5, 6, 8, 8, 12, 16, 16, 24}); }
  Node* Recent() { return Below(3) == 0 ? Pick(maps_) : maps_.back(); }

  Dim Extent(const std::string& symbol, int64_t value) {
    result_.sizes[symbol] = value;
    return Below(2) == 0 ? Dim::Symbol(symbol) : value;
  }

  Node* Input(const std::string& name, const Shape& shape) {
    return Must(builder_.Input(
        name, {DType::kF32, shape, Pick<Layout>({Layout::kRowMajor, Layout::kChannelsLast})}));
  }

  Node* Constant(const Ints& shape, float low, float high) {
    const Tensor value = Must(Tensor::Allocate(DType::kF32, shape));
    FillRandom(value, random_(), low, high);
    return builder_.Constant(value);
  }

  bool Runs(const Node& node) const {
    const auto holds = [&](const Condition& condition) { return condition.Holds(result_.sizes); };
    Requirements requirements;
    Must(InferShape(node, requirements));
    return std::ranges::all_of(requirements.open(), holds) &&
           Product(node.type.shape).Evaluate(result_.sizes) < 20000;
  }

  // A constant that broadcasts along some of the axes of `like`.
  Node* SideInput(const Node& like) {
    Ints shape;
    for (const Dim& extent : like.type.shape)
      shape.push_back(Below(2) == 0 ? extent.constant().value_or(1) : 1);
    shape.erase(shape.begin(), shape.begin() + Below(3));
    return Constant(shape, 0.5, 1.5);
  }

  Attributes Window() {
    return {{"strides", Ints{Pick<int>({1, 1, 2}), Pick<int>({1, 1, 2})}},
            {"dilations", Ints{1, Pick<int>({1, 1, 2})}},
            {"padding", Pick<std::string>({"same_upper", "same_lower"})}};
  }

  StatusOr<Node*> Conv(Node& x, int64_t channels) {
    int64_t groups = Pick<int64_t>({1, 1, 1, 2, channels});
    if (channels % groups != 0) groups = 1;
    const int64_t filters = groups > 2 ? groups : Below(2) == 0 ? channels : groups * Channels();
    const Ints shape = {filters, channels / groups, Pick<int>({1, 3}), Pick<int>({1, 2, 3})};
    const float scale = 2 / std::sqrt(shape[1] * shape[2] * shape[3]);
    Attributes attributes = Window();
    attributes["groups"] = groups;
    return builder_.Add(Op("conv"), {&x, Constant(shape, -scale, scale)}, attributes);
  }

  StatusOr<Node*> Step(Node& x) {
    const int64_t kind = Below(12);
    const std::optional<int64_t> channels = x.type.shape[1].constant();
    const auto vector = [&](float low) { return Constant({*channels}, low, 1); };
    if (kind < 3 && channels) return Conv(x, *channels);
    if (kind == 3 && channels) {
      if (Below(2) == 0) return builder_.Add(Op("bias_add"), {&x, vector(-1)});
      return builder_.Add(Op("batch_norm"), {&x, vector(0.5), vector(-1), vector(-1), vector(0.5),
                                             Constant({}, 0, 0.1)});
    }
    if (kind < 6)
      return builder_.Add(Op(Pick<std::string>({"relu", "sigmoid", "tanh", "hard_swish"})), {&x});
    if (kind == 6)
      return builder_.Add(Op(Pick<std::string>({"add", "sub", "mul", "div", "prelu"})),
                          {&x, SideInput(x)});
    if (kind < 9)
      return builder_.Add(Op(Pick<std::string>({"add", "sub", "mul"})), {Pick(maps_), &x});
    if (kind == 9)
      return builder_.Add(Op("concat"), {Pick(maps_), &x},
                          {{"axis", Pick<int64_t>({0, 1, 1, 1, 3})}});
    if (kind == 10) {
      return builder_.Add(
          Op("transpose"), {&x},
          {{"perm", Pick<Ints>({{0, 1, 3, 2}, {0, 2, 3, 1}, {0, 3, 1, 2}, {1, 0, 2, 3}})}});
    }
    if (Below(2) == 0) {
      return builder_.Add(Op("roi_align"), {boxes_, batch_, &x},
                          {{"size", Ints{2 + Below(3), 2 + Below(3)}},
                           {"scale", 0.5f},
                           {"ratio", Below(3)},
                           {"aligned", Below(2) == 0}});
    }
    Attributes attributes = Window();
    attributes["kernel"] = Ints{2, 3};
    attributes["dilations"] = Ints{1, 1};
    return builder_.Add(Op("max_pool"), {&x}, attributes);
  }

  std::mt19937_64 random_;
  RandomGraph result_;
  Builder builder_{result_.graph};
  std::vector<Node*> maps_;
  Node *boxes_ = nullptr, *batch_ = nullptr;
};

}  // namespace

RandomGraph MakeRandomGraph(uint64_t seed, int steps) { return Generator(seed).Run(steps); }

int SeedCount(int fallback) {
  const std::string count = Environment("DETFUSE_FUZZ_SEEDS");
  return count.empty() ? fallback : std::stoi(count);
}

}  // namespace detfuse
