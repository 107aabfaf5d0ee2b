// Each failed check or guard gives a slower kernel, a reason and the right result.
#include <cmath>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::Each;
using testing::HasSubstr;

std::string RoiHead(int channels, std::string_view layout = "channels_last") {
  return Cat("graph @g(%map: f16[2,", channels, ",16,16] ", layout,
             ", %boxes: f32[rois,4], %batch: i64[rois]) {", "%b = random 1 1 : f16[", channels, "]",
             R"(
    %0 = roi_align(%boxes, %batch, %map) {size=[3,4], ratio=2, aligned=true}
    %1 = bias_add(%0, %b)
    %y = relu(%1)
    return %y })");
}

std::string Conv(int channels, int filters) {
  return Cat("graph @g(%x: f16[n,", channels, ",9,7] channels_last) {", "%w = random 1 0.2 : f16[",
             filters, ",", channels, ",3,3]",
             "%0 = conv(%x, %w) {pads=[1,1,1,1]} %y = relu(%0) : f16[n,", filters,
             ",9,7] channels_last return %y }");
}

TEST(RoiFallback, IsNotTakenByAPackedMap) {
  Subject roi(RoiHead(8));
  roi.Check(roi.Inputs({{"rois", 5}}));
  EXPECT_EQ(roi.Launched(), "roi_align");
  EXPECT_EQ(roi.GuardFailures() + roi.Refusals(), "");
  EXPECT_EQ(roi.plan().steps[0].load_lanes, 8);
}

TEST(RoiFallback, PointerOneElementOffAlignment) {
  Subject roi(RoiHead(8));
  std::vector<Tensor> inputs = roi.Inputs({{"rois", 5}});
  inputs[0] = OffByOneElement(inputs[0]);
  roi.Check(inputs);
  EXPECT_EQ(roi.Launched(), "roi_align_handwritten + pointwise");
  EXPECT_EQ(roi.GuardFailures(), "the address of input \"map\" modulo 16 is 2 but must be 0\n");
}

TEST(RoiFallback, StridedMap) {
  Subject roi(RoiHead(8));
  std::vector<Tensor> inputs = roi.Inputs({{"rois", 5}});
  inputs[0] = Spread(inputs[0], 1, 2);
  roi.Check(inputs);
  EXPECT_EQ(roi.Launched(), "roi_align_handwritten + pointwise");
  EXPECT_EQ(roi.GuardFailures(), "stride 1 of input \"map\" is 2 but must be 1\n");
}

TEST(RoiFallback, IsNotTakenByRowsThatAreSkippedOrReversed) {
  Subject roi(RoiHead(8));
  std::vector<Tensor> inputs = roi.Inputs({{"rois", 5}});
  inputs[0] = Spread(inputs[0], 2, -3);
  roi.Check(inputs);
  EXPECT_EQ(roi.Launched(), "roi_align");
}

TEST(RoiFallback, ThreeAndFiveChannels) {
  for (const int channels : {3, 5}) {
    Subject roi(RoiHead(channels, ""));
    roi.Check(roi.Inputs({{"rois", 5}}));
    EXPECT_EQ(roi.Launched(), "roi_align_handwritten + pointwise");
    EXPECT_THAT(roi.Refusals(),
                HasSubstr(Cat("roi_align: a channel count of ", channels, " fills no vector")));
  }
}

TEST(RoiFallback, FusionOff) {
  CompileOptions options;
  options.fuse = false;
  Subject roi(RoiHead(8), options);
  roi.Check(roi.Inputs({{"rois", 5}}));
  EXPECT_EQ(roi.Launched(), "roi_align_handwritten; pointwise; pointwise");
}

TEST(RoiFallback, NoNvrtc) {
  const std::string before = Environment("DETFUSE_NVRTC");
  setenv("DETFUSE_NVRTC", "none", 1);
  const absl::Cleanup restore = [&] { setenv("DETFUSE_NVRTC", before.c_str(), 1); };
  Subject roi(RoiHead(8));
  roi.Check(roi.Inputs({{"rois", 5}}));
  EXPECT_EQ(roi.Launched(), "roi_align_handwritten; pointwise; pointwise");
  EXPECT_THAT(ErrorOf(Compile(ParseGraph(Conv(8, 8)), {})),
              HasSubstr("needs NVRTC: no NVRTC for sm_80"));
}

TEST(RoiFallback, OnePlanRunsThreeNoneAndThreeBoxes) {
  Subject roi(RoiHead(8));
  for (const int rois : {3, 0, 3}) {
    EXPECT_EQ(roi.Check(roi.Inputs({{"rois", rois}}))[0].shape, (Ints{rois, 8, 3, 4}));
    EXPECT_EQ(roi.Launched(), rois == 0 ? "" : "roi_align");
  }
}

TEST(RoiFallback, InvalidBoxesPoolToZeroAndAreCountedByBothKernels) {
  for (const int channels : {8, 3}) {
    Subject roi(
        Cat("graph @g(%map: f32[2,", channels, R"(,16,16], %boxes: f32[5,4], %batch: i64[5]) {
      %y = roi_align(%boxes, %batch, %map) {size=[2,2]} return %y })"));
    std::vector<Tensor> inputs = roi.Inputs();
    inputs[1] =
        Floats({5, 4}, {NAN, 0, 4, 4, 0, 0, INFINITY, 4, 0, 0, 4, 4, 0, 0, 4, 4, 0, 0, 4, 4});
    inputs[2] = Indices({0, 0, -1, 2, int64_t{1} << 32});
    for (int run = 0; run < 2; ++run) {
      EXPECT_THAT(Elements(roi.Check(inputs)[0]), Each(0));
      EXPECT_EQ(Must(roi.execution().InvalidBoxes()), 5);
    }
  }
}

TEST(RoiFallback, BothKernelsMakeNanOfAnInfinityUnderAWeightOfZero) {
  for (const bool fuse : {true, false}) {
    CompileOptions options;
    options.fuse = fuse;
    Subject roi(R"(graph @g(%map: f32[1,4,1,1], %boxes: f32[1,4], %batch: i64[1]) {
      %y = roi_align(%boxes, %batch, %map) {size=[1,1], ratio=2} return %y })",
                options);
    const Tensor map = Floats({1, 4, 1, 1}, {INFINITY, -INFINITY, INFINITY, -INFINITY});
    EXPECT_THAT(Elements(roi.Check({map, Floats({1, 4}, {0, 0, 1, 1}), Indices({0})})[0]),
                Each(testing::IsNan()));
  }
}

TEST(ConvFallback, RepacksAMisalignedOrStridedMapAndKeepsTensorCores) {
  Subject conv(Conv(16, 16));
  const Tensor x = conv.Inputs({{"n", 2}})[0];
  conv.Check({x});
  EXPECT_EQ(conv.Launched(), "conv_mma");
  conv.Check({OffByOneElement(x)});
  EXPECT_EQ(conv.Launched(), "layout + conv_mma");
  EXPECT_THAT(conv.GuardFailures(), HasSubstr("the address of input \"x\" modulo 16 is 2"));
  conv.Check({Spread(x, 1, 3)});
  EXPECT_EQ(conv.Launched(), "layout + conv_mma");
  EXPECT_THAT(conv.GuardFailures(), HasSubstr("stride 1 of input \"x\" is 3"));
}

TEST(ConvFallback, MisalignedOrStridedOutput) {
  Subject conv(Conv(16, 16));
  const std::vector<Tensor> inputs = conv.Inputs({{"n", 2}});
  const Tensor y = Must(AllocateOutputs(conv.plan(), inputs))[0];
  conv.Check(inputs, {OffByOneElement(y)});
  EXPECT_THAT(conv.GuardFailures(), HasSubstr("the address of output \"y\" modulo 16 is 2"));
  const Tensor spread = Spread(y, 1, 2);
  conv.Check(inputs, {spread});
  EXPECT_THAT(conv.GuardFailures(), HasSubstr("stride 1 of output \"y\" is 2"));
  EXPECT_EQ(spread.as<uint16_t>()[1], 0xffff) << "a gap was overwritten";
}

TEST(ConvFallback, ThreeAndFiveChannelsArePaddedAndKeepTensorCores) {
  for (const int channels : {3, 5}) {
    Subject conv(Conv(channels, 8 - channels));
    conv.Check(conv.Inputs({{"n", 2}}));
    EXPECT_EQ(conv.Launched(), "layout; conv_mma");
    EXPECT_THAT(conv.Refusals(), HasSubstr("lanes: "));
  }
}

TEST(ConvFallback, EmptyBatchLaunchesNothing) {
  Subject conv(Conv(16, 16));
  EXPECT_EQ(conv.Check(conv.Inputs({{"n", 0}}))[0].shape, (Ints{0, 16, 9, 7}));
  EXPECT_EQ(conv.Launched(), "");
}

TEST(ConvFallback, FilterOfUnknownShape) {
  Subject conv("graph @g(%x: f16[1,8,6,6], %w: f16[k,8,r,s]) { %y = conv(%x, %w) return %y }");
  conv.Check(conv.Inputs({{"k", 3}, {"r", 2}, {"s", 3}}));
  EXPECT_EQ(conv.Launched(), "conv_general");
  EXPECT_THAT(conv.Refusals(),
              HasSubstr("conv_mma: the filter's shape [k,8,r,s] is known only at run time"));
}

TEST(BiasOfUnknownLength, FusesAndIsCheckedAtEachCall) {
  Subject conv(R"(graph @g(%x: f16[1,8,6,6] channels_last, %b: f16[length]) {
    %w = random 1 0.2 : f16[8,8,3,3]
    %0 = conv(%x, %w)
    %1 = bias_add(%0, %b)
    %y = relu(%1)
    return %y })");
  std::vector<Tensor> inputs = conv.Inputs({{"length", 8}});
  const std::vector<Tensor> outputs = conv.Check(inputs);
  EXPECT_EQ(conv.Launched(), "conv_mma");
  inputs[1] = OffByOneElement(inputs[1]);
  conv.Check(inputs);
  EXPECT_THAT(conv.GuardFailures(), HasSubstr("the address of input \"b\" modulo 16 is 2"));
  EXPECT_THAT(ErrorOf(conv.execution().RunOnHost(conv.Inputs({{"length", 7}}), outputs)),
              HasSubstr("the length of the bias is 7 but must be 8"));
}

TEST(BiasOfUnknownLength, MayBeBroadcastOrBroadcastTheConv) {
  Subject conv(R"(graph @g(%x: f32[n,4,5,5], %b: f32[m,length,1,1]) {
    %w = random 1 0.2 : f32[8,4,3,3]
    %0 = conv(%x, %w)
    %y = add(%0, %b)
    return %y })");
  for (const int length : {8, 1}) {
    conv.Check(conv.Inputs({{"n", 3}, {"m", 1}, {"length", length}}));
    EXPECT_EQ(conv.GuardFailures(),
              length == 8 ? "" : "stride 1 of input \"b\" is 0 but must be 1\n");
  }
  conv.Check(conv.Inputs({{"n", 1}, {"m", 3}, {"length", 8}}));
  EXPECT_EQ(conv.Launched(), "layout; conv_tiled + pointwise");
  EXPECT_THAT(conv.GuardFailures(), HasSubstr("broadcasts it is 1 but must be 3"));
}

}  // namespace
}  // namespace detfuse
