// `integer_conv` and what follows it: its meaning by hand, and each kernel against the interpreter.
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

class IntegersOn : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    if (on_gpu()) return;
    SKIP_WITHOUT_CPU(GetParam());
  }
  static bool on_gpu() { return GetParam() == "gpu"; }
  static CompileOptions options() { return on_gpu() ? At(Precision::kFp16) : OnCpu(GetParam()); }

  // Integers take their whole range.
  static std::vector<Tensor> InputsOf(const Subject& subject, const Bindings& sizes = {}) {
    std::vector<Tensor> inputs = subject.Inputs(sizes);
    for (const Tensor& input : inputs) {
      const float least = input.dtype == DType::kI8 ? -128 : 0;
      if (!IsFloat(input.dtype)) FillRandom(input, input.size(), least, least + 256);
    }
    return inputs;
  }

  static void ExpectExact(std::string_view text, Subject& subject,
                          const std::vector<Tensor>& inputs) {
    const std::vector<Tensor> got = subject.Check(inputs),
                              expected = Must(Interpret(ParseGraph(text), inputs)).outputs;
    for (size_t i = 0; i < got.size(); ++i)
      EXPECT_EQ(Must(RelativeError(got[i], expected[i])), 0) << text;
  }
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
    EXPECT_EQ(subject.Launched(), on_gpu() ? "conv_general" : "conv_integer");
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
  if (on_gpu()) GTEST_SKIP() << "a GPU multiplies it as floats";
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
  if (on_gpu()) GTEST_SKIP() << "a GPU has no tables";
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
                         testing::Values("gpu", "portable", "avx2", cpu::kAvx2Vnni,
                                         cpu::kAvx512NoVnni, "avx512"));

}  // namespace
}  // namespace detfuse
