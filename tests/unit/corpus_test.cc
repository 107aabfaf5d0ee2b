// Every kernel family, at the sizes where tiles, vectors and windows end.
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using enum Precision;
using testing::HasSubstr;

struct Case {
  std::string name;
  std::string kind;  // A kernel that must run.
  std::string text;
  CompileOptions options = {};
  Bindings sizes = {};
};

void PrintTo(const Case& entry, std::ostream* out) { *out << entry.text; }

// Conv, bias and ReLU, with the conv's result also returned so that no sum hides behind a zero.
std::string Conv(std::string_view map, const Ints& filter, std::string_view attributes = "") {
  return Cat("graph @g(%x: f32", map, ") { %w = random 1 0.2 : f32", Bracketed(filter),
             " %b = random 2 0.5 : f32[", filter[0], "] %c = conv(%x, %w) {", attributes,
             "} %0 = bias_add(%c, %b) %y = relu(%0) return %y, %c }");
}

std::string Pool(std::string_view map, std::string_view attributes) {
  return Cat("graph @g(%x: ", map, ") { %0 = max_pool(%x) {", attributes,
             "} %y = tanh(%0) return %y }");
}

std::string Roi(std::string_view map, std::string_view attributes, std::string_view index = "i64") {
  return Cat("graph @g(%x: ", map, ", %boxes: f32[6,4], %batch: ", index,
             "[6]) { %0 = roi_align(%boxes, %batch, %x) {", attributes,
             "} %y = tanh(%0) return %y }");
}

CompileOptions Native(Precision precision) {
  CompileOptions options = At(precision);
  options.native_edges = true;
  return options;
}

std::vector<Case> Convs() {
  const std::string same = "pads=[1,1,1,1]", plain = Conv("[2,16,9,11]", {24, 16, 3, 3}, same);
  return {
      {"Fp16", "conv_mma", plain, At(kFp16)},
      {"Bf16", "conv_mma", plain, At(kBf16)},
      {"Tf32", "conv_mma", plain, At(kTf32)},
      {"Fp32", "conv_tiled", plain},
      {"Turing", "conv_mma", plain, At(kFp16, 75)},
      {"TuringBf16", "conv_", plain, At(kBf16, 75)},
      {"Hopper", "conv_mma", plain, At(kFp16, 90)},
      {"Blackwell", "conv_mma", plain, At(kFp16, 120)},
      {"NativeEdges", "conv_mma", plain, Native(kFp16)},
      {"LargeTile",
       "conv_mma",
       Conv("[n,40,h,w]", {200, 40, 3, 2}, same),
       At(kFp16, 86),
       {{"n", 2}, {"h", 9}, {"w", 8}}},
      {"MediumTile",
       "conv_mma",
       Conv("[n,8,h,w]", {52, 8, 1, 1}),
       At(kFp16),
       {{"n", 3}, {"h", 7}, {"w", 9}}},
      {"MediumTileFp32", "conv_tiled", Conv("[n,12,9,9]", {70, 12, 1, 3}), {}, {{"n", 3}}},
      {"SmallTile", "conv_mma", Conv("[1,24,9,9]", {65, 24, 2, 2}), At(kFp16)},
      {"OneChannelOneFilter", "conv_", Conv("[1,1,9,9]", {1, 1, 3, 3}), At(kFp16)},
      {"OneChannel", "conv_mma", Conv("[1,1,9,9]", {7, 1, 3, 3}), At(kFp16)},
      {"OnePixel", "conv_mma", Conv("[130,10,1,1]", {3, 10, 3, 3}, same), At(kFp16)},
      {"Stem", "conv_mma", Conv("[1,3,21,18]", {32, 3, 7, 7}, "strides=[2,2], pads=[3,3,3,3]"),
       At(kFp16)},
      {"OddChannelsFp32", "conv_tiled", Conv("[1,7,9,9]", {5, 7, 3, 3})},
      {"Asymmetric", "conv_mma",
       Conv("[1,8,12,15]", {8, 8, 2, 3}, "strides=[1,3], dilations=[3,2], pads=[0,4,2,1]"),
       At(kFp16)},
      {"SameLower",
       "conv_mma",
       Conv("[1,8,h,w]", {8, 8, 4, 2}, "strides=[2,3], padding=same_lower"),
       At(kFp16),
       {{"h", 7}, {"w", 10}}},
      {"Grouped", "conv_mma", Conv("[2,18,6,6]", {30, 6, 3, 3}, "groups=3"), At(kFp16)},
      {"GroupedFp32", "conv_tiled", Conv("[2,9,6,6]", {15, 3, 3, 3}, "groups=3")},
      {"GroupsOfOddChannels", "conv_general", Conv("[1,6,6,6]", {8, 3, 3, 3}, "groups=2"),
       At(kFp16)},
      {"ChannelMultiplier", "conv_general", Conv("[1,4,6,6]", {8, 1, 3, 3}, "groups=4")},
      {"Depthwise", "conv_depthwise",
       Conv("[2,20,7,7]", {20, 1, 5, 5}, "groups=20, strides=[2,2], pads=[2,2,2,2]"), At(kFp16)},
      {"DepthwiseRowMajor", "conv_depthwise",
       Conv("[2,5,7,7]", {5, 1, 3, 3}, "groups=5, dilations=[2,1]")},
      {"FilterAtRunTime", "conv_mma",
       "graph @g(%x: f32[1,6,5,5], %w: f32[10,6,3,3]) { %y = conv(%x, %w) return %y }", At(kFp16)},
  };
}

std::vector<Case> Others() {
  return {
      {"Pool", "max_pool",
       Pool("f16[2,12,9,8] channels_last", "kernel=[3,3], strides=[2,2], pads=[1,1,1,1]")},
      {"PoolCeil",
       "max_pool",
       Pool("f32[1,3,h,w]", "kernel=[3,2], strides=[2,3], dilations=[1,2], ceil=true"),
       {},
       {{"h", 8}, {"w", 10}}},
      {"PoolWide", "max_pool", Pool("f32[1,4,5,40]", "kernel=[1,33], pads=[0,16,0,16]")},
      {"Roi", "roi_align", Roi("f32[2,24,16,16]", "size=[7,7], ratio=2, aligned=true"), At(kFp16)},
      {"RoiNativeEdges", "roi_align", Roi("f32[2,40,16,16]", "size=[7,7], ratio=2"), Native(kFp16)},
      {"RoiAdaptive", "roi_align", Roi("f32[2,6,16,16]", "size=[2,3], scale=0.8", "i32")},
      {"RoiPastItsTable", "roi_align", Roi("f32[2,4,60,60]", "size=[1,2], scale=4")},
      {"RoiHighRatio", "roi_align", Roi("f32[2,2,16,16]", "size=[1,1], ratio=19")},
      {"RoiMaxCorner", "roi_align", Roi("bf16[2,8,16,16]", "size=[3,3], mode=max_corner")},
      {"RoiMaxSample", "roi_align", Roi("f32[2,8,16,16]", "size=[3,3], ratio=2, mode=max_sample")},
      {"RoiUnknownChannels", "roi_align", Roi("f32[2,c,16,16]", "size=[2,2]"), {}, {{"c", 7}}},
      {"RoiWide", "roi_align_handwritten", Roi("f32[2,2,16,16]", "size=[1,70]")},
      {"RoiHandWrittenMax", "roi_align_handwritten",
       Roi("bf16[2,3,16,16]", "size=[3,3], mode=max_sample", "i32")},
      {"RoiEmptyMap", "roi_align", Roi("f32[2,4,h,16]", "size=[2,2]"), {}, {{"h", 0}}},
      {"EveryPointwiseOp", "pointwise", R"(graph @g(%x: f32[3,5,8], %v: f32[5], %s: f32[1,8]) {
         %a = constant 0.2 : f32[]  %b = constant 0.5 : f32[]
         %p = sigmoid(%v)
         %0 = batch_norm(%x, %v, %v, %v, %p, %a)  %1 = prelu(%0, %s)  %2 = hard_swish(%1)
         %3 = hard_sigmoid(%x, %a, %b)  %4 = div(%2, %3)  %5 = tanh(%4)  %6 = clip(%x, %s, %b)
         %7 = sub(%5, %6)  %8 = mul(%7, %s)  %9 = bias_add(%8, %v)  %10 = relu(%9)  %y = add(%10, %7)
         return %y })"},
      {"Scalar", "pointwise", "graph @g(%x: f32[]) { %y = tanh(%x) return %y }"},
      {"RankEight", "pointwise",
       "graph @g(%x: f32[2,1,3,1,2,1,2,3], %z: f32[2,1,2,1,3,1,3]) { %y = mul(%x, %z) return %y }"},
      {"InputAsOutput", "layout", R"(graph @g(%x: i64[5]) { return %x as "a", %x as "b" })"},
      {"Transpose", "layout",
       "graph @g(%x: f16[3,37,21]) { %y = transpose(%x) {perm=[2,0,1]} return %y }"},
      {"ConcatInPlace", "conv_mma", R"(graph @g(%x: f32[1,8,6,6]) {
         %u = random 1 0.3 : f32[3,8,1,1]  %v = random 2 0.3 : f32[16,8,1,1]  %w = random 3 0.3 : f32[8,27,3,3]
         %0 = conv(%x, %u)  %1 = conv(%x, %v)  %2 = concat(%0, %1, %x)  %y = conv(%2, %w)
         return %y })",
       At(kFp16)},
  };
}

class Corpus : public testing::TestWithParam<Case> {};

TEST_P(Corpus, MatchesTheInterpreter) {
  const Case& entry = GetParam();
  Subject subject(entry.text, entry.options);
  subject.Check(subject.Inputs(entry.sizes));
  EXPECT_THAT(subject.Launched() + ";",
              HasSubstr(entry.kind == "roi_align" ? "roi_align;" : entry.kind));
  for (const Module& module : subject.plan().modules) {
    EXPECT_EQ(ReadResources(module.log).spill_bytes, 0) << module.name;
    EXPECT_THAT(module.log, Not(HasSubstr("warning"))) << module.name;
  }
}

std::string NameOf(const testing::TestParamInfo<Case>& info) { return info.param.name; }
INSTANTIATE_TEST_SUITE_P(Conv, Corpus, testing::ValuesIn(Convs()), NameOf);
INSTANTIATE_TEST_SUITE_P(Other, Corpus, testing::ValuesIn(Others()), NameOf);

TEST(Fp16, OnlyTheMapsNeedFitItsRange) {
  for (const bool fuse : {true, false}) {
    CompileOptions options = At(kFp16);
    options.fuse = fuse;
    Subject subject(R"(graph @g(%x: f32[1,8,4,4], %v: f32[8,1,1]) {
      %w = random 1 0.3 : f32[8,8,1,1]  %large = constant 1e6 : f32[]
      %0 = add(%v, %large)  %1 = mul(%x, %large)  %2 = div(%1, %0)  %y = conv(%2, %w)
      return %y })",
                    options);
    subject.Check(subject.Inputs());
  }
}

TEST(Fp16, AModelsOwnRoundingSurvivesFusion) {
  Subject subject(R"(graph @g(%x: f16[64]) {
    %large = constant 1536 : f16[]  %0 = add(%x, %large)  %y = sub(%0, %large)
    return %y })",
                  At(kFp16));
  EXPECT_THAT(Elements(subject.Check(subject.Inputs())[0]),
              testing::Each(testing::AnyOf(-1, 0, 1)));
}

TEST(NotFinite, PassesThroughEveryKernel) {
  for (const Precision precision : {kFp32, kFp16}) {
    Subject subject(R"(graph @g(%x: f32[1,5,8,8]) {
      %w = random 1 0.2 : f32[6,5,3,3]  %low = constant -1 : f32[]  %high = constant 1 : f32[]
      %0 = conv(%x, %w)  %1 = relu(%0)  %2 = clip(%1, %low, %high)  %y = max_pool(%2) {kernel=[2,2]}
      return %y })",
                    At(precision));
    const std::vector<Tensor> inputs = subject.Inputs();
    inputs[0].as<float>()[0] = NAN;
    inputs[0].as<float>()[63] = INFINITY;
    const std::vector<float> y = Elements(subject.Check(inputs)[0]);
    EXPECT_EQ(std::ranges::count_if(y, [](float value) { return std::isnan(value); }), 6);
  }
}

}  // namespace
}  // namespace detfuse
