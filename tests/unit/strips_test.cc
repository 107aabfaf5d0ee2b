// The CPU's convs that run down strips, alone and in chains.
#include <cmath>

#include "tests/unit/harness.h"

namespace detfuse {
namespace {

struct Layer {
  int64_t filters, rows, columns;
  std::string attributes = {};
  std::string op = "conv";
  std::string activation = "tanh";
};
constexpr int64_t kDepthwise = 0;
constexpr char kSame[] = "pads=[1,1,1,1]", kHalving[] = "pads=[1,1,1,1], strides=[2,2]";

// `before` makes %v0 of %x. Layer i makes %vi, and `after` makes %y of the last.
std::string Network(int64_t channels, std::string_view layout, const std::vector<Layer>& layers,
                    std::string_view before = "", std::string_view after = "") {
  std::string text = Cat("graph @g(%x: f32[n,", channels, ",h,w] ", layout, ") { ", before);
  std::string last = before.empty() ? "%x" : "%v0";
  for (int i = 1; const auto& [filters, rows, columns, attributes, op, activation] : layers) {
    const int64_t groups = filters == kDepthwise ? channels : 1, depth = channels / groups;
    channels = filters == kDepthwise ? channels : filters;
    text += Cat(" %w", i, " = random ", i, " 0.2 : f32",
                Bracketed(Ints{channels, depth, rows, columns}), " %b", i, " = random 9", i,
                " 0.3 : f32[", channels, "] %c", i, " = ", op, "(", last, ", %w", i,
                ") {groups=", groups, attributes.empty() ? "" : ", ", attributes, "} %d", i,
                " = bias_add(%c", i, ", %b", i, ") %v", i, " = ", activation, "(%d", i, ")");
    last = Cat("%v", i++);
  }
  return Cat(text, " ", after.empty() ? Cat("return ", last) : after, " }");
}

class Strips : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { SKIP_WITHOUT_CPU(GetParam()); }

  // At sizes of less than a pass, with ragged passes, and with several strips.
  static std::string Run(const std::string& text) {
    Subject subject(text, OnCpu(GetParam()));
    for (const Ints& size : {Ints{1, 1, 1}, {2, 9, 13}, {1, 3, 271}, {1, 37, 5}})
      subject.Check(subject.Inputs({{"n", size[0]}, {"h", size[1]}, {"w", size[2]}}));
    return subject.Launched();
  }
};

TEST_P(Strips, AStemReadsEitherLayout) {
  for (const char* layout : {"", "channels_last"}) {
    EXPECT_EQ(Run(Network(3, layout, {{16, 3, 3, kHalving}})), "conv_direct");
    EXPECT_EQ(Run(Network(3, layout, {{70, 7, 4, "pads=[3,0,3,5], strides=[2,3]"}})),
              "conv_direct");
  }
}

TEST_P(Strips, FewFiltersShareTheirLanesAmongChannels) {
  for (const int64_t filters : {1, 2, 4, 6, 8, 12, 20, 24})
    EXPECT_EQ(Run(Network(48, "channels_last", {{filters, 1, 1}})), "conv_direct") << filters;
}

TEST_P(Strips, ATransposedConvHasPhases) {
  for (const int64_t filters : {kDepthwise, int64_t{1}, int64_t{19}}) {
    for (const Layer& layer :
         {Layer{filters, 2, 2, "strides=[2,2]", "conv_transpose"},
          {filters, 4, 3, "strides=[2,4], dilations=[1,2], pads=[1,0,2,1], output_padding=[1,0]",
           "conv_transpose"}}) {
      EXPECT_EQ(Run(Network(8, "channels_last", {layer})),
                filters == kDepthwise ? "conv_depthwise" : "conv_direct");
    }
  }
}

TEST_P(Strips, APrologueIsComputedOnceOrElseUnderEachTap) {
  for (const char* window : {kSame, "pads=[90,90,90,90], dilations=[90,90]"}) {
    EXPECT_EQ(Run(Network(20, "channels_last", {{kDepthwise, 3, 3, window}}, "%v0 = sigmoid(%x)")),
              "conv_depthwise");
  }
}

TEST_P(Strips, AnInvertedResidualIsOneKernel) {
  EXPECT_EQ(Run(Network(12, "channels_last", {{72, 1, 1}, {kDepthwise, 3, 3, kSame}, {12, 1, 1}},
                        "", "%y = add(%v3, %x) return %y")),
            "conv_chain");
  EXPECT_EQ(
      Run(Network(8, "",
                  {{35, 1, 1}, {kDepthwise, 5, 5, "pads=[2,1,2,3], strides=[2,2]"}, {9, 1, 1}})),
      "conv_chain");
}

TEST_P(Strips, AStemTakesWhatFollows) {
  EXPECT_EQ(Run(Network(
                3, "",
                {{8, 3, 3, kHalving}, {kDepthwise, 3, 3, kSame}, {16, 1, 1}, {8, 3, 3, kHalving}})),
            "conv_chain");
}

TEST_P(Strips, AChainMaySkipPixelsOrSpreadThem) {
  EXPECT_EQ(Run(Network(4, "", {{8, 1, 1}, {8, 1, 1, "strides=[3,2]"}})), "conv_chain");
  const Layer doubling{8, 2, 2, "strides=[2,2]", "conv_transpose"},
      overlapping{1, 4, 4, kHalving, "conv_transpose"};
  EXPECT_EQ(Run(Network(4, "channels_last", {doubling, overlapping})), "conv_chain");
}

TEST_P(Strips, AMapThatIsWantedElsewhereEndsAChain) {
  EXPECT_EQ(Run(Network(8, "", {{24, 1, 1}, {kDepthwise, 3, 3, kSame}, {8, 1, 1}}, "",
                        "return %v3, %v1")),
            "conv_direct; conv_chain");
}

TEST_P(Strips, ASiblingDoesNotEndAChain) {
  EXPECT_EQ(Run(Network(8, "", {{24, 1, 1}, {kDepthwise, 3, 3, kSame}}, "",
                        "%u = random 7 0.2 : f32[8,8,1,1] %s = conv(%x, %u) return %v2, %s")),
            "conv_chain; conv_direct");
}

TEST_P(Strips, ANanReachesOnlyItsWindows) {
  Subject subject(Network(4, "", {{20, 1, 1}, {kDepthwise, 3, 3, kSame}, {2, 1, 1}}),
                  OnCpu(GetParam()));
  const std::vector<Tensor> inputs = subject.Inputs({{"n", 1}, {"h", 12}, {"w", 300}});
  for (const int at : {0, 4 * 300 + 151, 12 * 300 - 1}) inputs[0].as<float>()[at] = NAN;
  const std::vector<float> y = Elements(subject.Check(inputs)[0]);
  EXPECT_EQ(std::ranges::count_if(y, [](float it) { return std::isnan(it); }), 2 * (4 + 9 + 4));
}

TEST_P(Strips, AStridedMapTakesTheStagesApart) {
  Subject subject(Network(3, "", {{8, 3, 3, kSame}, {kDepthwise, 3, 3}}), OnCpu(GetParam()));
  std::vector<Tensor> inputs = subject.Inputs({{"n", 1}, {"h", 6}, {"w", 21}});
  inputs[0] = Spread(inputs[0], 3, -2);
  subject.Check(inputs);
  EXPECT_EQ(subject.Launched(), "conv_direct + conv_depthwise");
}

INSTANTIATE_TEST_SUITE_P(OnTheCpu, Strips, testing::ValuesIn(kIsaNames),
                         [](const auto& info) { return Cat(info.param); });

}  // namespace
}  // namespace detfuse
