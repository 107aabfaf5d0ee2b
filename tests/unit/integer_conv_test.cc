// `integer_conv` and what follows it: its meaning by hand, and each kernel against the interpreter.
#include <cmath>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "ops/interpreter.h"
#include "runtime/random.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST(IntegerConv, PadsWithTheZeroPoint) {
  const Graph graph = ParseGraph(R"(graph @g(%x: u8[1,1,1,2]) {
    %w = constant [1, 200, 7, 9] : u8[2,1,1,2]
    %zero = constant 10 : u8[]
    %zeros = constant [2, 7] : u8[2,1,1,1]
    %y = integer_conv(%x, %w, %zero, %zeros) {pads=[0,1,0,0]}  return %y })");
  const Tensor x = Must(Convert(Floats({1, 1, 1, 2}, {255, 0}), DType::kU8));
  EXPECT_THAT(Elements(Must(Interpret(graph, {x})).outputs[0]),
              ElementsAre(245 * 198, -245 - 10 * 198, 245 * 2, -10 * 2));
}

// Integers take their whole range.
std::vector<Tensor> InputsOf(const Subject& subject, const Bindings& sizes = {}) {
  std::vector<Tensor> inputs = subject.Inputs(sizes);
  for (const Tensor& input : inputs) {
    const float least = input.dtype == DType::kI8 ? -128 : 0;
    if (!IsFloat(input.dtype)) FillRandom(input, input.size(), least, least + 256);
  }
  return inputs;
}

void ExpectExact(std::string_view text, Subject& subject, const std::vector<Tensor>& inputs) {
  const std::vector<Tensor> got = subject.Check(inputs),
                            expected = Must(Interpret(ParseGraph(text), inputs)).outputs;
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_EQ(Must(RelativeError(got[i], expected[i])), 0) << text;
}

class IntegersOn : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    if (on_gpu()) return;
    SKIP_WITHOUT_CPU(GetParam());
  }
  static bool on_gpu() { return GetParam() == "gpu"; }
  static CompileOptions options() { return on_gpu() ? At(Precision::kFp16) : OnCpu(GetParam()); }
};

// `count` numbers from `low` to `high`, as a list.
std::string Spanning(int64_t count, int low, int high) {
  Ints numbers(count);
  for (int64_t i = 0; i < count; ++i) numbers[i] = low + (i * i * 7 + i * 113) % (high - low + 1);
  return Bracketed(numbers);
}

struct Case {
  std::string map, filter_type;
  Ints filter;
  int low, high;
  bool asymmetric = false;
  std::string attributes = {};

  std::string Text() const {
    const int64_t count = filter[0] * filter[1] * filter[2] * filter[3];
    return Cat("graph @g(%x: ", map, ", %zero: ", map.substr(0, 2), "[]) {", " %w = constant ",
               Spanning(count, low, high), " : ", filter_type, Bracketed(filter),
               " %zeros = constant ", Spanning(filter[0], low, high), " : ", filter_type, "[",
               filter[0], ",1,1,1]", " %y = integer_conv(%x, %w, %zero",
               asymmetric ? ", %zeros) " : ") ", attributes, " return %y }");
  }
};

TEST_P(IntegersOn, SumsExactly) {
  const Case cases[] = {
      {"u8[n,20,3,w] channels_last", "i8", {17, 20, 1, 1}, -128, 127},  // Read in place.
      {"u8[1,8,3,3] channels_last", "u8", {5, 8, 1, 1}, 0, 255, true, "{strides=[2,2]}"},
      {"i8[2,7,3,4] channels_last", "i8", {9, 7, 3, 3}, -64, 64, false, "{pads=[1,2,1,0]}"},
      {"u8[1,10,4,5] channels_last",
       "u8",
       {6, 5, 2, 3},
       0,
       255,
       true,
       "{groups=2, strides=[1,2], dilations=[2,1], padding=same_upper}"},
      {"i8[1,3,4,75]", "i8", {3, 3, 3, 3}, -128, 127, true, "{pads=[1,1,1,1], strides=[2,2]}"}};
  for (const Case& each : cases) {
    Subject subject(each.Text(), options());
    std::vector<Tensor> inputs = InputsOf(subject, {{"n", 2}, {"w", 5}});
    ExpectExact(each.Text(), subject, inputs);
    EXPECT_THAT(
        subject.Launched(),
        testing::EndsWith(on_gpu() && each.filter[1] == 5 ? "conv_general" : "conv_integer"));
    inputs[0] = Spread(Spread(inputs[0], 1, 3), 3, -2);
    ExpectExact(each.Text(), subject, inputs);
  }
}

// Two of the largest products saturate 16 bits, and the sums of a deep product pass 2^24.
TEST_P(IntegersOn, NeitherSaturatesNorRoundsEarly) {
  for (const int weight : {64, 65, -128}) {
    const std::string text =
        Cat("graph @g(%x: u8[1,", on_gpu() ? 1200 : 9001, ",1,2] channels_last) { %w = constant ",
            weight, " : i8[", on_gpu() ? "1,1200" : "33,9001",
            ",1,1] %zero = constant 0 : u8[] %y = integer_conv(%x, %w, %zero) return %y }");
    Subject subject(text, options());
    const std::vector<Tensor> inputs = subject.Inputs();
    FillRandom(inputs[0], 1, 250, 256);
    ExpectExact(text, subject, inputs);
  }
}

// Without VNNI two steps of small weights share 16 bits, but for those few that would overflow.
TEST_P(IntegersOn, PairsSmallWeights) {
  Ints weights(size_t{19} * 140, 3);
  for (const int first : {8, 140 * 18 + 26}) {
    for (const int i : {0, 1, 4, 5}) weights[first + i] = first == 8 ? 60 : -33;
  }
  const std::string text = Cat(
      "graph @g(%x: u8[1,140,1,7] channels_last) { %w = constant ", Bracketed(weights),
      " : i8[19,140,1,1] %zero = constant 9 : u8[] %y = integer_conv(%x, %w, %zero) return %y }");
  Subject subject(text, options());
  const std::vector<Tensor> inputs = subject.Inputs();
  FillRandom(inputs[0], 1, 250, 256);
  ExpectExact(text, subject, inputs);
}

// Each scale is a power of two, so floats and integers agree on every tie.
constexpr char kNetwork[] = R"(graph @g(%x: f32[1,3,8,20]) {
  %s = constant 0.03125 : f32[]  %t = constant 0.0625 : f32[]  %u = constant 0.015625 : f32[]
  %z = constant 120 : u8[]  %o = constant 0 : i8[]  %low = constant 0 : f32[]  %high = constant 255 : f32[]
  %v = constant $V : i8[18,3,3,3]  %w = constant $W : i8[18,18,1,1]  %last = constant $L : i8[4,36,1,1]
  %vf = dequantize(%v, %u, %o)  %wf = dequantize(%w, %u, %o)  %lastf = dequantize(%last, %u, %o)
  %b = constant 0.25 : f32[18]
  %xq = quantize(%x, %u, %z, %low, %high) : u8[1,3,8,20]  %xf = dequantize(%xq, %u, %z)
  %0 = conv(%xf, %vf) {pads=[1,1,1,1]}  %1 = bias_add(%0, %b)
  %1q = quantize(%1, %t, %z, %low, %high) : u8[1,18,8,20]  %1f = dequantize(%1q, %t, %z)
  %2 = hard_swish(%1f)
  %2q = quantize(%2, %s, %z, %low, %high) : u8[1,18,8,20]  %2f = dequantize(%2q, %s, %z)
  %3 = max_pool(%2f) {kernel=[2,2], strides=[2,2]}  %4 = conv(%3, %wf)
  %4q = quantize(%4, %t, %z, %low, %high) : u8[1,18,4,10]  %4f = dequantize(%4q, %t, %z)
  %5 = resize(%4f) {shape=[1,18,8,20]}  %6 = add(%5, %2f)  %7 = concat(%6, %2f) {axis=1}
  %7q = quantize(%7, %t, %z, %low, %high) : u8[1,36,8,20]  %7f = dequantize(%7q, %t, %z)
  %y = conv(%7f, %lastf)  return %y })";

TEST_P(IntegersOn, RunsAQuantisedNetwork) {
  const std::string text = absl::StrReplaceAll(kNetwork, {{"$V", Spanning(486, -127, 127)},
                                                          {"$W", Spanning(324, -50, 50)},
                                                          {"$L", Spanning(144, -127, 127)}});
  Subject subject(text, options());
  std::vector<Tensor> inputs = subject.Inputs();
  inputs[0].as<float>()[5] = NAN;
  inputs[0].as<float>()[90] = INFINITY;
  ExpectExact(text, subject, inputs);
  EXPECT_THAT(subject.Launched(), HasSubstr("conv_integer; max_pool; conv_integer"));
  EXPECT_THAT(subject.Launched(), Not(HasSubstr("conv_packed")));
}

// A table has the interpreter's own value for every byte, and a quantiser its ties and its NaN.
TEST_P(IntegersOn, QuantisesAsTheInterpreterDoes) {
  constexpr char kText[] = R"(graph @g(%q: i8[259], %x: f32[259]) {
    %s = constant 0.043 : f32[]  %t = constant 0.0039 : f32[]  %half = constant 0.5 : f32[]
    %z = constant -3 : i8[]  %low = constant -100 : f32[]  %high = constant 127 : f32[]
    %0 = dequantize(%q, %s, %z)  %1 = sigmoid(%0)  %2 = mul(%0, %1)
    %y = quantize(%2, %t, %z, %low, %high) : i8[259]
    %r = quantize(%x, %half, %z, %low, %high) : i8[259]  return %y, %r })";
  Subject subject(kText, options());
  const std::vector<Tensor> inputs = subject.Inputs();
  for (int i = 0; i < 259; ++i) {
    inputs[0].as<int8_t>()[i] = static_cast<int8_t>(i);
    inputs[1].as<float>()[i] = static_cast<float>(i - 130) * 0.75f;
  }
  std::ranges::copy(std::array{NAN, INFINITY, -INFINITY}, inputs[1].as<float>());
  ExpectExact(kText, subject, inputs);
}

INSTANTIATE_TEST_SUITE_P(Each, IntegersOn,
                         testing::Values("gpu", "portable", "avx2", "avx2-vnni", "avx512-no-vnni",
                                         "avx512"));

// The quotients of the floats around each tie, for scales whose reciprocals round both ways.
TEST_P(IntegersOn, DividesAsTheInterpreterDoes) {
  constexpr int kNear = 7, kCount = 300 * kNear;
  for (const float scale : {0.0517f, 0x1.fffffep-4f, 3e-7f}) {
    const std::string text = Cat("graph @g(%x: f32[", kCount, R"(]) { %s = constant )",
                                 absl::StrFormat("%.9g", scale), R"( : f32[]
      %z = constant 121 : u8[]  %low = constant 0 : f32[]  %high = constant 255 : f32[]
      %y = quantize(%x, %s, %z, %low, %high) : u8[)",
                                 kCount, "] return %y }");
    Subject subject(text, options());
    const std::vector<Tensor> inputs = subject.Inputs();
    for (int i = 0; i < kCount; ++i) {
      const int level = i / kNear - 140;
      const float tie = (static_cast<float>(level) + 0.5f) * scale;
      inputs[0].as<float>()[i] =
          std::bit_cast<float>(std::bit_cast<int>(tie) + i % kNear - kNear / 2);
    }
    ExpectExact(text, subject, inputs);
  }
}

class IntegersOnArch : public testing::TestWithParam<int> {
 protected:
  static CompileOptions options() { return Sized(At(Precision::kFp32, GetParam()), 12); }

  // Also holds the kernel to no spill, and to no bank conflict.
  static void ExpectCandidate(const Case& conv, const std::string& candidate,
                              const Bindings& sizes = {}) {
    SCOPED_TRACE(candidate);
    const TemporaryFolder folder;
    const Path path = folder.path() / "traffic";
    setenv("DETFUSE_SIM_TRAFFIC", path.c_str(), 1);
    const absl::Cleanup restore = [] { unsetenv("DETFUSE_SIM_TRAFFIC"); };
    const std::string text = conv.Text();
    Subject subject(text, Forcing(text, options(), candidate));
    ExpectExact(text, subject, InputsOf(subject, sizes));
    EXPECT_EQ(subject.Candidates(), candidate);
    ExpectCleanCompilation(subject.plan());
    std::ifstream file(path);
    std::string kernel, line, space, direction;
    for (int64_t requests = 0, cost = 0, least = 0;
         file >> kernel >> line >> space >> direction >> requests >> cost >> least;)
      EXPECT_TRUE(space != "shared" || cost == least) << "line " << line;
  }
};

// The pairs of types take turns, and so do filters with zero points where the sums leave room.
TEST_P(IntegersOnArch, SumExactlyInEveryTile) {
  const std::pair<int, int> tiles[] = {{128, 128}, {128, 256}, {256, 128}, {128, 96}, {128, 64},
                                       {64, 128},  {64, 64},   {128, 32},  {64, 32},  {128, 16}};
  for (int turn = GetParam(); const auto& [m, n] : tiles) {
    const bool is_signed = ++turn % 2 == 0;
    ExpectCandidate({Cat(turn / 2 % 2 == 0 ? "u8" : "i8", "[2,48,9,8]"),
                     is_signed ? "i8" : "u8",
                     {n - 3, 48, 2, 2},
                     is_signed ? -128 : 0,
                     is_signed ? 127 : 255,
                     turn % 3 == 0 && m * n < 128 * 128,
                     "{pads=[1,0,0,1]}"},
                    Cat("mma-", m, "x", n));
  }
}

TEST_P(IntegersOnArch, JoinTheirSplits) {
  ExpectCandidate({"u8[n,120,4,w]", "u8", {40, 120, 3, 3}, 0, 255, true, "{pads=[1,1,1,1]}"},
                  "mma-64x64-split4", {{"n", 2}, {"w", 9}});
}

TEST_P(IntegersOnArch, MultiplyDepthwise) {
  ExpectCandidate({"u8[1,24,5,w] channels_last",
                   "u8",
                   {24, 1, 3, 3},
                   0,
                   255,
                   true,
                   "{groups=24, pads=[1,1,1,1], strides=[1,2]}"},
                  GetParam() % 2 == 0 ? "row-4" : "row-2", {{"w", 13}});
}

INSTANTIATE_TEST_SUITE_P(Each, IntegersOnArch, testing::Values(75, 80, 89, 90, 120));

// Two siblings on as many images as the data keep, of which one adds its own map.
TEST(IntegersOnAGpu, FollowACount) {
  const std::string text = Cat(R"(graph @g(%x: i8[n,16,3,5], %scores: f32[n]) {
    %none = constant 0 : f32[]  %passes = less(%none, %scores)  %rows = nonzero(%passes) {count=k}
    %index = reshape(%rows) {shape=[k,1,1,1]}  %kept = gather(%x, %index) {axis=0}
    %s = constant 64 : f32[]  %z = constant -7 : i8[]
    %v = constant )",
                               Spanning(2304, -128, 127), " : i8[16,16,3,3] %w = constant ",
                               Spanning(720, -128, 127), R"( : i8[5,16,3,3]
    %a = integer_conv(%kept, %v, %z) {pads=[1,1,1,1]}  %b = integer_conv(%kept, %w, %z) {pads=[1,1,1,1]}
    %floats = dequantize(%kept, %s, %z)  %y = add(%a, %floats)  return %y, %b })");
  Subject subject(text, At(Precision::kFp16));
  const std::vector<Tensor> inputs = InputsOf(subject, {{"n", 7}});
  ExpectExact(text, subject, inputs);
  EXPECT_THAT(subject.Launched(), testing::AllOf(HasSubstr("conv_integer"),
                                                 Not(HasSubstr("conv_integer; conv_integer"))));
  std::fill_n(inputs[1].as<float>(), inputs[1].size(), -1);
  ExpectExact(text, subject, inputs);
}

TEST(IntegersOnAGpu, KeepTheirKernelsWhateverTheChannelsAndStrides) {
  const std::pair<Case, std::string> cases[] = {
      {{"u8[2,1,5,6]", "i8", {5, 1, 3, 3}, -128, 127, true, "{pads=[1,1,1,1]}"}, "conv_integer"},
      {{"i8[1,2,5,6] channels_last", "u8", {1, 2, 1, 2}, 0, 255, true, "{pads=[0,1,0,0]}"},
       "conv_integer"},
      {{"u8[1,24,5,4] channels_last",
        "i8",
        {15, 8, 3, 1},
        -128,
        127,
        true,
        "{groups=3, pads=[2,0,1,0], dilations=[2,1]}"},
       "conv_integer"},
      {{"i8[n,32,3,3] channels_last",
        "i8",
        {8, 32, 3, 3},
        -128,
        127,
        false,
        "{padding=same_lower}"},
       "conv_integer"},
      {{"i8[2,10,4,9] channels_last",
        "i8",
        {10, 1, 2, 3},
        -128,
        127,
        false,
        "{groups=10, pads=[1,9,0,9], dilations=[1,9]}"},
       "conv_depthwise"}};
  for (const int arch : {75, 80}) {
    for (const auto& [each, kernel] : cases) {
      Subject subject(each.Text(), At(Precision::kFp32, arch));
      ExpectExact(each.Text(), subject, InputsOf(subject, {{"n", 0}}));
      const std::vector<Tensor> inputs = InputsOf(subject, {{"n", 3}});
      for (const Tensor& map : {inputs[0], OffByOneElement(inputs[0]), Spread(inputs[0], 1, -3)}) {
        ExpectExact(each.Text(), subject, {map, inputs[1]});
        EXPECT_THAT(subject.Launched(), testing::EndsWith(kernel)) << each.Text();
      }
    }
  }
}

}  // namespace
}  // namespace detfuse
