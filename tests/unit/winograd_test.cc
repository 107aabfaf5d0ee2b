// Winograd's accuracy: each result is held to its own window, whatever else its tile holds.
#include <cmath>
#include <span>

#include "ops/interpreter.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

constexpr int64_t kChannels = 51, kFilters = 43, kHeight = 21, kWidth = 23;

std::span<float> Span(const Tensor& tensor) { return {tensor.as<float>(), size_t(tensor.size())}; }

Tensor Squared(const Tensor& tensor) {
  Tensor squares = Floats(tensor.shape, Elements(tensor));
  for (float& x : Span(squares)) x *= x;
  return squares;
}

struct Conv {
  explicit Conv(int64_t rows = 3, int64_t columns = 3, const Ints& strides = {1, 1},
                int64_t channels = kChannels, int64_t filters = kFilters)
      : graph(ParseGraph(Cat("graph @g(%x: f32[2,", channels, ",h,w]) { %w = random 1 0.1 : f32[",
                             filters, ",", channels, ",", rows, ",", columns,
                             "] %y = conv(%x, %w) {pads=[", rows / 2, ",", columns / 2, ",",
                             rows / 2, ",", columns / 2, "], strides=", Bracketed(strides),
                             "} return %y }"))) {}

  const Tensor& filter() const { return graph.outputs[0].value->operands[1]->value; }
  Tensor Map(int64_t height = kHeight, int64_t width = kWidth) const {
    return RandomInputs(graph.InputPorts(), {{"h", height}, {"w", width}})[0];
  }
  std::string Refusals() const { return Subject(graph.Clone(), OnCpu()).Refusals(); }

  // The largest error, as a share of the norm of that result's own products. `scale` brings their
  // squares into fp32's range.
  double WorstError(Subject& subject, const Tensor& map, float scale = 1) const {
    const Numbers got = Elements(subject.Check({map})[0]);  // Which compares what is not finite.
    EXPECT_THAT(subject.Launched(), HasSubstr("conv_winograd"));
    const Numbers wanted = Elements(Must(Interpret(graph, {map})).outputs[0]);
    Graph squared = graph.Clone();
    squared.outputs[0].value->operands[1]->value = Squared(filter());
    const Tensor scaled = Floats(map.shape, Elements(map));
    for (float& x : Span(scaled)) x *= scale;
    const Numbers energies = Elements(Must(Interpret(squared, {Squared(scaled)})).outputs[0]);
    double worst = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      if (std::isfinite(wanted[i]) && got[i] != wanted[i])
        worst =
            std::max<double>(worst, std::abs(got[i] - wanted[i]) * scale / std::sqrt(energies[i]));
    }
    return worst;
  }

  Graph graph;
};

void Edit(const Tensor& tensor, const std::function<void(const Ints&, float&)>& edit) {
  float* x = tensor.as<float>();
  ForEachIndex(tensor.shape, [&](const Ints& at) { edit(at, *x++); });
}

// They fall on many places of a tile.
bool IsSpot(const Ints& at) { return at[1] == 10 && at[2] % 7 == at[0] && at[3] % 11 == at[2] % 3; }
bool IsHole(const Ints& at) { return at[2] > 2 && at[2] < 16 && at[3] > 4; }

// The instruction set, the taps and the strides.
class Winograd : public testing::TestWithParam<std::tuple<const char*, Ints, Ints>> {
  void SetUp() override { SKIP_WITHOUT_CPU(std::get<0>(GetParam())); }
};

TEST_P(Winograd, HoldsEachResultToItsOwnWindow) {
  const auto& [isa, taps, strides] = GetParam();
  const int more = taps == Ints{3, 3} && strides[0] > 1 ? 10 : 0;  // Or it would not pay.
  const Conv conv(taps[0], taps[1], strides, kChannels + more, kFilters + more);
  Subject subject(conv.graph.Clone(), OnCpu(isa));
  EXPECT_LT(conv.WorstError(subject, conv.Map()), 5e-5);
  for (const float outlier : {30.f, 100.f, 300.f, 1e6f, -3.4e38f, INFINITY, NAN}) {
    const Tensor map = conv.Map();
    Edit(map, [&](const Ints& at, float& x) { x = IsSpot(at) ? outlier : x; });
    EXPECT_LT(conv.WorstError(subject, map), 1e-4) << outlier;
  }
  for (const float scale : {1.f, 1e-30f, 1e30f}) {  // A window of zeros allows no error at all.
    const Tensor map = conv.Map();
    Edit(map, [&](const Ints& at, float& x) { x = IsHole(at) ? 0 : x * scale; });
    EXPECT_LT(conv.WorstError(subject, map, 1 / scale), 1e-4) << scale;
  }
}

auto Tile(const char* isa, const Ints& taps, const Ints& strides = {1, 1}) {
  return std::tuple(isa, taps, strides);
}

INSTANTIATE_TEST_SUITE_P(Tiles, Winograd,
                         testing::Values(Tile("portable", {3, 3}), Tile("avx512", {3, 3}),
                                         Tile("avx2", {3, 3}), Tile("avx2", {5, 5}),
                                         Tile("avx2", {1, 3}), Tile("avx2", {7, 1}),
                                         Tile("avx2", {1, 9})));
INSTANTIATE_TEST_SUITE_P(
    Phases, Winograd,
    testing::Values(Tile("portable", {3, 3}, {2, 2}), Tile("avx2", {3, 3}, {2, 2}),
                    Tile("avx512", {3, 3}, {2, 2}), Tile("avx512", {3, 3}, {1, 2}),
                    Tile("avx2", {4, 5}, {2, 2}), Tile("avx512", {7, 7}, {2, 2}),
                    Tile("avx2", {7, 1}, {2, 2})));

class WinogradSizes : public testing::TestWithParam<const char*> {
  void SetUp() override { SKIP_WITHOUT_CPU(GetParam()); }
};

// The last slice of its channels and its last panel are short.
TEST_P(WinogradSizes, TransformsALargeFilterAsItRuns) {
  for (const int stride : {1, 2}) {
    const Conv conv(3, 3, {stride, stride}, 171, 125);
    Subject subject(conv.graph.Clone(), OnCpu(GetParam()));
    EXPECT_LT(subject.plan().constant_bytes, conv.filter().size() * 4 * 1.2);
    const Tensor map = conv.Map(5 * stride, 6 * stride);
    map.at<float>({0, 170, 0, 0}) = 1e6;
    map.at<float>({1, 3, 4, 5}) = NAN;
    EXPECT_LT(conv.WorstError(subject, map), 1e-4) << stride;
  }
}

// Blocks start within a row and within an image, and end in passes of every length.
TEST_P(WinogradSizes, TakesFewChannelsAndAnyNumberOfTiles) {
  const Conv conv(3, 3, {1, 1}, 12, 31);
  Subject subject(conv.graph.Clone(), OnCpu(GetParam()));
  for (int width = 1; width < 60; width += 4)
    EXPECT_LT(conv.WorstError(subject, conv.Map(width < 30 ? 3 : 9, width)), 1e-4) << width;
}

INSTANTIATE_TEST_SUITE_P(Isas, WinogradSizes, testing::Values("portable", "avx2", "avx512"));

class WinogradFilter : public testing::Test {
  void SetUp() override { SKIP_WITHOUT_CPU("portable"); }
};

TEST_F(WinogradFilter, LargeValuesUnderSmallWeightsHideNoOutlier) {
  const Conv conv;
  Edit(conv.filter(), [](const Ints& at, float& w) { w *= at[1] == 0 ? 1e-5f : 1; });
  const Tensor map = conv.Map();
  Edit(map, [](const Ints& at, float& x) { x = at[1] == 0 || IsSpot(at) ? 1e5f : x; });
  Subject subject(conv.graph.Clone(), OnCpu());
  EXPECT_LT(conv.WorstError(subject, map), 1e-4);
}

TEST_F(WinogradFilter, MustBeFinite) {
  const Conv conv;
  Span(conv.filter()).back() = INFINITY;
  EXPECT_THAT(conv.Refusals(), HasSubstr("not finite"));
}

TEST_F(WinogradFilter, OfOnesCountsAMaskExactly) {
  const Conv conv;
  std::ranges::fill(Span(conv.filter()), 1);
  const Tensor mask = conv.Map();
  for (float& x : Span(mask)) x = x > 0;
  EXPECT_EQ(Elements(Subject(conv.graph.Clone(), OnCpu()).Check({mask})[0]),
            Elements(Must(Interpret(conv.graph, {mask})).outputs[0]));
  EXPECT_THAT(conv.Refusals(), HasSubstr("only round weights"));
}

TEST_F(WinogradFilter, MayHaveZerosButNoBlindSpot) {
  const auto refusals = [](const std::function<bool(const Ints&)>& is_zero) {
    const Conv conv;
    Edit(conv.filter(), [&](const Ints& at, float& w) { w = is_zero(at) ? 0 : w; });
    return conv.Refusals();
  };
  EXPECT_EQ(refusals([](const Ints& at) { return at[0] == 0 || at[1] == 7; }), "");
  EXPECT_EQ(refusals([](const Ints& at) { return (at[1] + at[2] + at[3]) % 2 == 0; }), "");
  const auto ignores = HasSubstr("ignores a tap or a channel");
  EXPECT_THAT(refusals([](const Ints& at) { return at[0] == 6 && at[1] == 50; }), ignores);
  EXPECT_THAT(refusals([](const Ints& at) { return at[2] == 2 && at[3] > 0; }), ignores);
}

TEST_F(WinogradFilter, IsLeftAloneInAModelWithQuantisers) {
  const Subject quantised(R"(graph @g(%x: f32[1,64,h,w]) {
    %w = random 1 0.1 : f32[64,64,3,3]  %s = constant 0.5 : f32[]  %zero = constant 0 : f32[]  %high = constant 255 : f32[]
    %0 = conv(%x, %w)  %y = quantize(%0, %s, %zero, %zero, %high)
    return %y })",
                          OnCpu());
  EXPECT_THAT(quantised.Refusals(), HasSubstr("conv_winograd: its rounding would break the ties"));
}

}  // namespace
}  // namespace detfuse
