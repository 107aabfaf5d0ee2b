// The selection kernels against the interpreter, index for index, at the sizes where a vector, a
// block or a chunk ends.
#include <random>

#include "codegen/cuda/nvrtc.h"
#include "ir/text.h"
#include "ops/interpreter.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

enum class Values { kDistinct, kTied, kWild, kRising };
constexpr Values kAllValues[] = {Values::kDistinct, Values::kTied, Values::kWild, Values::kRising};

// The parameter is an architecture, or 0 for the CPU.
class Selection : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (GetParam() == 0 && !cpu::FindLlvm().ok()) GTEST_SKIP() << "no LLVM";
  }

  void Load(const std::string& text) {
    graph_ = ParseGraph(text);
    subject_.emplace(text, GetParam() == 0 ? OnCpu() : At(Precision::kFp16, GetParam()));
    for (const Module& module : subject_->plan().modules)
      EXPECT_EQ(ReadResources(module.log).spill_bytes, 0) << module.name;
    ExpectCleanCompilation(subject_->plan());
  }

  // Returns the first output.
  Ints Check(const std::vector<Tensor>& inputs) {
    const std::vector<Tensor> got = subject_->Check(inputs);
    const Results expected = Must(Interpret(graph_, inputs));
    for (size_t i = 0; i < got.size(); ++i) {
      EXPECT_EQ(Must(ToVector<int64_t>(got[i])), Must(ToVector<int64_t>(expected.outputs[i])))
          << graph_.outputs[i].name << " of " << Bracketed(inputs[0].shape);
    }
    return Must(ToVector<int64_t>(got[0]));
  }

  Tensor Scores(const Ints& shape, Values values, DType type = DType::kF32) {
    const Numbers odd = {NAN, -NAN, INFINITY, -INFINITY, 0.0f, -0.0f, 1e-42f, -1e-42f};
    Numbers scores(Product(ToShape(shape)).Evaluate({}));
    for (int i = 0; float& x : scores) {
      x = values == Values::kRising     ? i++
          : values == Values::kDistinct ? Below(1 << 20) * 0x1p-13f - 64
                                        : Below(9) - 4;
      if (values == Values::kWild && Below(4) == 0) x = odd[Below(odd.size())];
    }
    return Must(Convert(Floats(shape, scores), type));
  }

  // On a grid, so that many an IoU is exactly a half. Some are flat, flipped or not finite.
  Tensor Boxes(int64_t images, int64_t count, int field, DType type = DType::kF32) {
    Numbers corners;
    for (int64_t i = 0; i < images * count; ++i) {
      const float x = Below(field), y = Below(field);
      corners.insert(corners.end(), {x, y, x + Below(8) - 1, y + Below(8) - 1});
      if (Below(50) == 0) corners.end()[-1 - Below(4)] = Below(2) == 0 ? NAN : INFINITY;
    }
    return Must(Convert(Floats({images, count, 4}, corners), type));
  }

  int Below(int limit) { return random_() % limit; }

  std::mt19937 random_;
  Graph graph_;
  std::optional<Subject> subject_;
};

TEST_P(Selection, ArgMaxFindsTheFirstOrTheLast) {
  Load(R"(graph @g(%x: f32[n,c,w]) {
    %0 = arg_max(%x) {axis=1}  %1 = arg_max(%x) {axis=1, largest=false, last=true}
    %2 = arg_max(%x) {axis=1, skips_nan=true, last=true}  %3 = arg_max(%x) {axis=2, last=true}
    %4 = arg_max(%x) {axis=2, skips_nan=true, largest=false}  return %0, %1, %2, %3, %4 })");
  for (const Ints& shape : {Ints{2, 5, 3}, {1, 9, 519}, {1, 70, 9}, {2, 0, 4}, {0, 3, 3}}) {
    for (const Values values : kAllValues) Check({Scores(shape, values)});
  }
  Check({Spread(Scores({2, 9, 13}, Values::kTied), 2, -2)});
  EXPECT_EQ(Check({Floats({1, 3, 4}, {1, NAN, -0.0f, -INFINITY, NAN, 1, 0, -INFINITY, NAN, NAN, 0,
                                      -INFINITY})}),
            (Ints{1, 0, 0, 0}));
}

TEST_P(Selection, TopKSortsAsManyAsItIsAsked) {
  Load(R"(graph @g(%x: f32[n,w], %like: f32[k]) {
    %0 = top_k(%x) {axis=1, count=k}  %1 = top_k(%x) {axis=1, count=k, largest=false}
    return %0, %1 })");
  const auto room = [](int64_t count) { return Must(Tensor::Allocate(DType::kF32, {count})); };
  for (const auto& [length, count] :
       {std::pair(1, 1), {13, 13}, {9, 8}, {100, 7}, {100, 9}, {2600, 1}, {2100, 1025}}) {
    for (const Values values : kAllValues) Check({Scores({1, length}, values), room(count)});
  }
  Check({Spread(Scores({3, 90}, Values::kTied), 1, -1), room(5)});
  Check({Scores({2, 0}, Values::kTied), room(0)});
  EXPECT_EQ(Check({Floats({1, 6}, {-0.0f, 1, INFINITY, 0, -NAN, 1}), room(6)}),
            (Ints{4, 2, 1, 5, 0, 3}));
  EXPECT_THAT(ErrorOf(OutputShapes(subject_->plan(), {Scores({1, 3}, Values::kTied), room(4)})),
              testing::HasSubstr("the count is 4 but must be at most 3"));
}

TEST_P(Selection, TakesEveryType) {
  for (const DType type : {DType::kBF16, DType::kI64, DType::kI8, DType::kBool}) {
    Load(Cat("graph @g(%x: ", type, R"([3,150,2]) { %0 = top_k(%x) {axis=1, count=70, largest=false}
      %1 = arg_max(%x) {axis=1}  %2 = nonzero(%x) {count=k}  return %0, %1, %2 })"));
    const Tensor x = Scores({3, 150, 2}, IsFloat(type) ? Values::kWild : Values::kTied, type);
    // Floats could not tell these apart.
    for (int i = 0; type == DType::kI64 && i < x.size(); ++i)
      x.as<int64_t>()[i] += (Below(3) - 1) * (int64_t{1} << 62);
    Check({x});
  }
}

TEST_P(Selection, NonZeroKeepsItsOrderAcrossParts) {
  Load("graph @g(%x: f32[n,h,w]) { %y = nonzero(%x) {count=k} return %y }");
  const int64_t several_parts = GetParam() == 0 ? 45001 : 3001;
  for (const Ints& shape : {Ints{1, 1, 1}, {2, 7, 37}, {1, 3, several_parts}, {2, 0, 3}})
    Check({Scores(shape, Values::kWild)});
  Check({Spread(Scores({2, 5, 9}, Values::kTied), 1, -2)});
  EXPECT_EQ(Check({Floats({1, 2, 2}, {0, -0.0f, 0, 0})}), Ints{});
  EXPECT_EQ(Check({Floats({1, 2, 2}, {1e-42f, -0.0f, 0, NAN})}), (Ints{0, 0, 0, 0, 1, 1}));
}

TEST_P(Selection, NmsServesEveryImageAndClass) {
  Load(
      R"(graph @g(%boxes: f32[n,b,4], %scores: f32[n,c,b], %iou: f32[], %least: f32[], %most: i64[]) {
    %0 = nms(%boxes, %scores, %iou, %least, %most) {count=i}
    %1 = nms(%boxes, %scores, %iou) {count=j, boxes=ordered, limit=33}
    %2 = nms(%boxes, %scores, %iou, %most) {count=k, boxes=centres}  return %0, %1, %2 })");
  const auto check = [&](const Ints& shape, Values values, float iou, float least, int64_t most) {
    return Check({Spread(Boxes(shape[0], shape[2], 9), 2, -1), Scores(shape, values),
                  Tensor::Scalar(iou), Tensor::Scalar(least), Tensor::Integers({most}, {})});
  };
  for (const Values values : kAllValues) check({2, 2, 70}, values, 0.5, -1, 1000);
  for (const float iou : {-1.0f, 0.0f, 1.0f, NAN}) check({1, 2, 40}, Values::kWild, iou, -0.0f, 5);
  EXPECT_EQ(check({1, 2, 9}, Values::kTied, 0.5, NAN, 5), Ints{});
  EXPECT_EQ(check({1, 2, 9}, Values::kTied, 0.5, -9, -1), Ints{});
  for (const Ints& empty : {Ints{0, 2, 5}, {2, 0, 5}, {2, 2, 0}})
    EXPECT_EQ(check(empty, Values::kTied, 0.5, -9, 5), Ints{});
}

TEST_P(Selection, NmsGoesOnPastItsFirstChunk) {
  Load(R"(graph @g(%boxes: f16[1,b,4], %scores: f16[1,1,b], %most: i32[]) {
    %iou = constant 0.25 : f32[]  %y = nms(%boxes, %scores, %iou, %most) {count=k, boxes=ordered}
    return %y })");
  const auto check = [&](const Tensor& boxes, Values values, int64_t most) {
    return Check({boxes, Scores({1, 1, boxes.shape[1]}, values, DType::kF16),
                  Must(Convert(Tensor::Integers({most}, {}), DType::kI32))});
  };
  EXPECT_GT(check(Boxes(1, 1100, 60, DType::kF16), Values::kTied, 5000).size(), 3 * 512);
  // Each box hides only the next, so every other one stays, and no warp is settled in one round.
  Numbers chain;
  for (int i = 0; i < 100; ++i) chain.insert(chain.end(), {i + 0.0f, 0, i + 2.0f, 1});
  const Tensor linked = Must(Convert(Floats({1, 100, 4}, chain), DType::kF16));
  EXPECT_EQ(check(linked, Values::kRising, 5000).size(), 3 * 50);
  // All but the worst are one box, so the second that it keeps is the last that it meets.
  Numbers same;
  for (int i = 0; i < 2048; ++i) same.insert(same.end(), {0, 0, i == 0 ? 99.0f : 1, 1});
  EXPECT_EQ(check(Must(Convert(Floats({1, 2048, 4}, same), DType::kF16)), Values::kRising, 2),
            (Ints{0, 0, 2047, 0, 0, 0}));
}

// Under fp16 these scores and boxes would tie.
TEST_P(Selection, ReadsItsOperandsInFullPrecision) {
  Load(R"(graph @g(%x: f32[1,8,1,1]) {
    %w = random 1 0.5 : f32[8,8,1,1]  %one = constant 1 : f32[]  %near = add(%x, %one)
    %best = top_k(%near) {axis=1, count=3}  %c = conv(%near, %w)  %zero = constant 0 : f32[]
    %nothing = mul(%c, %zero)  return %best, %nothing })");
  EXPECT_EQ(Check({Floats({1, 8, 1, 1}, {0, 1e-5, 2e-5, 3e-5, 4e-5, 5e-5, 6e-5, 7e-5})}),
            (Ints{7, 6, 5}));
}

INSTANTIATE_TEST_SUITE_P(On, Selection, testing::Values(0, 75, 80, 90), [](const auto& info) {
  return info.param == 0 ? "cpu" : Cat("sm", info.param);
});

TEST(SelectionOps, NameWhatIsWrongWithTheirOperands) {
  const auto error = [](const std::string& op) {
    return ErrorOf(
        Parse(Cat("graph @g(%b: f32[1,5,4], %s: f32[1,2,5], %t: f32[], %v: f32[1]) { %y = ", op,
                  " return %y }"),
              Ops()));
  };
  for (const auto& [op, words] : std::vector<std::pair<std::string, std::string>>{
           {"arg_max(%s) {axis=3}", "has no axis 3"},
           {"top_k(%s) {axis=2, count=6}", "the count is 6"},
           {"top_k(%s) {axis=2, count=-1}", "axis 2"},
           {"nonzero(%t) {count=k}", "has no axis 0"},
           {"nonzero(%s) {count=3}", "a new symbol"},
           {"nms(%s, %s, %t) {count=k}", "the length of a box"},
           {"nms(%b, %b, %t) {count=k}", "the number of scores"},
           {"nms(%b, %s, %v) {count=k}", "the IoU threshold"},
           {"nms(%b, %s, %t, %t, %t) {count=k}", "one float and one integer"},
           {"nms(%b, %s, %t) {count=k, limit=-1}", "the limit"}}) {
    EXPECT_THAT(error(op), testing::HasSubstr(words));
  }
}

}  // namespace
}  // namespace detfuse
