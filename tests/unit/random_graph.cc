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
      const size_t before = result_.graph.nodes.size();
      try {
        maps_.push_back(Step(Recent()));
      } catch (const std::runtime_error&) {  // Its shapes do not fit.
        result_.graph.nodes.resize(before);
      }
    }
    // Most values that nothing reads are outputs, and so are a few others.
    std::vector<Output>& outputs = result_.graph.outputs = {{"y", maps_.back()}};
    NodeMap<int> uses = result_.graph.CountUses();
    for (Node* map : maps_) {
      if (Below(10) < (uses[map] == 0 && !map->is(OpKind::kInput) ? 8 : 1))
        outputs.push_back({Cat("y", outputs.size()), Below(5) == 0 ? Flatten(map) : map});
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

  Node* Add(std::string_view op, std::vector<Node*> operands, Attributes attributes = {}) {
    Node* node = Must(builder_.Add(Op(op), std::move(operands), std::move(attributes)));
    const auto holds = [&](const Condition& condition) { return condition.Holds(result_.sizes); };
    Requirements requirements;
    Must(InferShape(*node, requirements));
    const int64_t size = Product(node->type.shape).Evaluate(result_.sizes);
    if (!std::ranges::all_of(requirements.open(), holds) || size == 0 || size >= 20000)
      Must(Invalid("it cannot run"));
    return node;
  }

  static int64_t Fixed(const Dim& extent) {
    if (!extent.constant()) Must(Invalid("it is symbolic"));
    return *extent.constant();
  }
  Node* Reshape(Node* x, const Shape& shape) { return Add("reshape", {x}, {{"shape", shape}}); }
  Node* Flatten(Node* x) {
    const Shape& shape = x->type.shape;
    return Reshape(x, {shape[0], shape[1] * shape[2] * shape[3]});
  }
  Node* Weight(const Ints& shape, int64_t depth) {
    return Constant(shape, -2 / std::sqrt(depth), 2 / std::sqrt(depth));
  }
  Ints Axes() { return Pick<Ints>({{2, 3}, {2, 3}, {1}, {3}, {0}, {1, 2}}); }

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

  Node* Conv(Node* x) {
    const int64_t channels = Fixed(x->type.shape[1]);
    int64_t groups = Pick<int64_t>({1, 1, 1, 2, channels});
    if (channels % groups != 0) groups = 1;
    Attributes attributes = Window();
    attributes["groups"] = groups;
    const int64_t rows = Pick<int>({1, 1, 3}), columns = Pick<int>({1, 1, 2, 3});
    const auto filter = [&](int64_t count) {
      return Weight({count, channels / groups, rows, columns}, channels / groups * rows * columns);
    };
    const int64_t filters = groups > 2 ? groups : Below(2) == 0 ? channels : groups * Channels();
    const int64_t kind = Below(8);
    if (kind == 0) return Add("conv_transpose", {x, filter(filters)}, attributes);
    if (kind == 1) {
      const auto beside = [&](int64_t count) {
        return Add("conv", {x, filter(count * rows * columns)}, attributes);
      };
      std::vector<Node*> operands = {x, filter(filters),
                                     Add("mul", {beside(2), Constant({}, 0.2, 0.3)})};
      if (Below(2) == 0) operands.push_back(Add("sigmoid", {beside(1)}));
      return Add("deform_conv", operands, attributes);
    }
    Node* conv = Add("conv", {x, filter(filters)}, attributes);
    if (kind > 3) return conv;
    return Add("concat",
               {Pointwise(conv), Add("conv", {x, filter(groups * Channels())}, attributes)});
  }

  Node* Pointwise(Node* x) {
    const auto vector = [&](float low) { return Constant({Fixed(x->type.shape[1])}, low, 1); };
    switch (Below(8)) {
      case 0:
        return Add("bias_add", {x, vector(-1)});
      case 1:
        return Add("batch_norm",
                   {x, vector(0.5), vector(-1), vector(-1), vector(0.5), Constant({}, 0, 0.1)});
      case 2:
      case 3:
        return Add(Pick<std::string>({"add", "sub", "mul", "div", "prelu", "min"}),
                   {x, SideInput(*x)});
      case 4: {
        Node* side = SideInput(*x);
        return Add("where", {Add("less", {x, side}), x, side});
      }
      default:
        return Add(Pick<std::string>({"relu", "sigmoid", "tanh", "hard_swish", "abs"}), {x});
    }
  }

  Node* View(Node* x) {
    const Shape shape = x->type.shape;
    const auto transpose = [&](Node* of, const Ints& perm) {
      return Add("transpose", {of}, {{"perm", perm}});
    };
    switch (Below(7)) {
      case 0:
        return transpose(x, Pick<Ints>({{0, 1, 3, 2}, {0, 2, 3, 1}, {0, 3, 1, 2}, {1, 0, 2, 3}}));
      case 1: {
        const int64_t axis = 1 + Below(3), step = Pick<int>({1, 1, 2, -1}), skipped = Below(3);
        return Add("slice", {x},
                   {{"axis", axis},
                    {"start", step < 0 ? shape[axis] - 1 : skipped},
                    {"count", (shape[axis] - skipped) / std::abs(step)},
                    {"step", step}});
      }
      case 2: {  // A channel shuffle.
        Node* split = Reshape(x, {shape[0], 2, shape[1] / 2, shape[2], shape[3]});
        return Reshape(Pointwise(transpose(split, {0, 2, 1, 3, 4})), shape);
      }
      case 3:
        return Reshape(x, Pick<Shape>({{shape[0], shape[1], shape[2] * shape[3], 1},
                                       {shape[0], shape[1] * shape[2], 1, shape[3]},
                                       {shape[0], shape[1], shape[3], shape[2]}}));
      case 4:
        return Add("expand", {x}, {{"shape", Pick(maps_)->type.shape}});
      default:
        return Add("concat", {Pick(maps_), x}, {{"axis", Pick<int64_t>({0, 1, 1, 1, 3})}});
    }
  }

  Node* Sample(Node* x) {
    if (Below(3) == 0) {
      return Add("pad", {x},
                 {{"before", Shape{0, Below(4) / 3, Below(2), Below(3) - 1}},
                  {"after", Shape{0, 0, Below(3), Below(2)}},
                  {"mode", Pick<std::string>({"constant", "constant", "edge", "reflect"})}});
    }
    Node* like = Pick(maps_);
    const Shape shape = {x->type.shape[0], x->type.shape[1], like->type.shape[2],
                         like->type.shape[3]};
    Node* resized =
        Add("resize", {x},
            {{"shape", shape},
             {"mode", Pick<std::string>({"floor", "linear"})},
             {"coordinates", Pick<std::string>({"asymmetric", "half_pixel", "align_corners"})}});
    return shape == like->type.shape ? Add("add", {like, resized}) : resized;
  }

  Node* Reduce(Node* x) {
    const int64_t kind = Below(4);
    if (kind == 0) return Add("softmax", {x}, {{"axes", Axes()}});
    if (kind == 1) return Add("group_norm", {x}, {{"groups", Below(3)}, {"epsilon", 0.5f}});
    Node* reduced =
        Add("reduce", {x}, {{"axes", Axes()}, {"mode", Pick<std::string>({"mean", "max"})}});
    return kind == 2 ? reduced : Add("mul", {x, Add("sigmoid", {reduced})});
  }

  Node* MatMul(Node* x) {
    const Shape shape = x->type.shape;
    const int64_t columns = Channels();
    if (Below(3) == 0) {
      Node* product = Add("matmul", {x, Add("transpose", {x}, {{"perm", Ints{0, 1, 3, 2}}})});
      return Add("mul", {product, Constant({}, 0.1, 0.2)});
    }
    if (Below(2) == 0) x = Flatten(x);
    const int64_t depth = Fixed(x->type.shape.back());
    Node* product = Pointwise(Add("matmul", {x, Weight({depth, columns}, depth)}));
    return product->type.rank() == 4 ? product : Reshape(product, {shape[0], columns, 1, 1});
  }

  Node* Pool(Node* x) {
    if (Below(2) == 0) {
      std::vector<Node*> operands = {boxes_, batch_, x};
      Attributes attributes = {{"size", Ints{2 + Below(3), 2 + Below(3)}},
                               {"scales", Numbers{0.5}},
                               {"ratio", Below(3)},
                               {"aligned", Below(2) == 0}};
      if (Below(2) == 0) {
        operands.push_back(Pick(maps_));
        attributes["scales"] = Numbers{0.5, 0.25};
        attributes["areas"] = Numbers{100};
      }
      return Add("roi_align", operands, attributes);
    }
    Attributes attributes = Window();
    attributes["kernel"] = Ints{2, 3};
    attributes["dilations"] = Ints{1, 1};
    return Add(Pick<std::string>({"max_pool", "avg_pool"}), {x}, attributes);
  }

  Node* Join(Node* x) { return Add(Pick<std::string>({"add", "sub", "mul"}), {Pick(maps_), x}); }

  Node* Step(Node* x) {
    using G = Generator;
    const auto step = Pick<Node* (G::*)(Node*)>({&G::Conv, &G::Conv, &G::Conv, &G::Pointwise,
                                                 &G::Pointwise, &G::Pointwise, &G::Pointwise,
                                                 &G::Join, &G::Join, &G::View, &G::View, &G::View,
                                                 &G::Sample, &G::Reduce, &G::MatMul, &G::Pool});
    return (this->*step)(x);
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
