// The reference semantics of RoIAlign and RoIPool, on maps whose answers can be worked out by hand.
#include "ops/interpreter.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::FloatNear;

// Element (y, x) of the 4x4 map is `offset + 10 y + x`, so a sample's value spells its position.
std::vector<float> Pool(const std::vector<float>& box, std::string_view attributes,
                        float offset = 0) {
  std::vector<float> map(16);
  for (size_t i = 0; i < map.size(); ++i)
    map[i] = offset + static_cast<float>(i / 4 * 10 + i % 4);  // NOLINT(bugprone-integer-division)
  const int64_t length = box.size();
  const Graph graph =
      ParseGraph(Cat("graph @g(%map: f32[1,1,4,4], %boxes: f32[1,", length, "], %batch: i64[1]) {",
                     "%y = roi_align(%boxes, %batch, %map) {", attributes, "} return %y }"));
  return Elements(
      Must(Interpret(graph, {Floats({1, 1, 4, 4}, map), Floats({1, length}, box), Indices({0})}))
          .outputs[0]);
}

TEST(RoiAlign, AlignedShiftsByHalfAPixelAfterScaling) {
  EXPECT_THAT(Pool({2, 2, 6, 6}, "size=[1,2], scale=0.5, ratio=1"), ElementsAre(21.5, 22.5));
  EXPECT_THAT(Pool({2, 2, 6, 6}, "size=[1,2], scale=0.5, ratio=1, aligned=true"),
              ElementsAre(16, 17));
}

TEST(RoiAlign, OnlyAnUnalignedBoxGrowsToOnePixel) {
  EXPECT_THAT(Pool({1, 1, 1, 1}, "size=[1,1]"), ElementsAre(16.5));
  EXPECT_THAT(Pool({1, 1, 1, 1}, "size=[1,1], ratio=2, aligned=true"), ElementsAre(5.5));
  EXPECT_THAT(Pool({1, 1, 1, 1}, "size=[1,1], aligned=true"), ElementsAre(0))
      << "it has no samples";
}

TEST(RoiAlign, SamplesAtMinusOneAndAtTheLengthAreInside) {
  // The samples are at -2 to 5 along row 0.
  EXPECT_THAT(Pool({-2.5, -0.5, 5.5, 0.5}, "size=[1,8], ratio=1", 1),
              ElementsAre(0, 1, 1, 2, 3, 4, 4, 0));
  EXPECT_THAT(Pool({-2.5, -0.5, 5.5, 0.5}, "size=[1,1]", 1), ElementsAre(FloatEq(15.0 / 8)));
}

TEST(RoiAlign, TheMaxModesDiffer) {
  EXPECT_THAT(Pool({1, 1, 2, 2}, "size=[1,1], mode=max_sample"), ElementsAre(16.5));
  EXPECT_THAT(Pool({1, 1, 2, 2}, "size=[1,1], mode=max_corner"), ElementsAre(22.0 / 4));
  EXPECT_THAT(Pool({1, 1, 2, 2}, "size=[1,1], mode=max_sample", -100), ElementsAre(-83.5));
  EXPECT_THAT(Pool({1, 1, 9, 2}, "size=[1,1], mode=max_sample", -100), ElementsAre(0))
      << "from outside";
}

TEST(RoiAlign, AnEnormousBoxCostsNoMoreThanTheMap) {
  // 2^40 samples, of which 25 reach the map; their mean is the value at its centre.
  const float side = 1 << 20;
  EXPECT_THAT(Pool({-8, -8, side - 8, side - 8}, "size=[1,1]"),
              ElementsAre(FloatNear(25 * 16.5 / side / side, 1e-13)));
  EXPECT_THAT(Pool({-3e38, -3e38, 3e38, 3e38}, "size=[1,1]"), ElementsAre(0));
}

TEST(RoiAlign, APositiveAngleTurnsABoxAnticlockwise) {
  const std::string how = "size=[1,2], ratio=1, aligned=true, rotated=true";
  const auto near = [](float x) { return FloatNear(x, 1e-5); };
  EXPECT_THAT(Pool({2, 2, 2, 1, 0}, how), ElementsAre(16, 17));
  EXPECT_THAT(Pool({2, 2, 2, 1, 90}, how + ", angle_scale=0.017453292"),
              ElementsAre(near(21.5), near(11.5)));
  EXPECT_THAT(Pool({2, 2, 2, 1, 1.5707964}, how + ", angle_scale=-1"),
              ElementsAre(near(11.5), near(21.5)));
}

TEST(RoiAlign, AnEnormousRotatedBoxVisitsEverySampleOnTheMap) {
  // Its samples lie as those of a smaller box do, which also covers the map.
  const float small = Pool({2, 2, 16, 16, 0.5}, "size=[1,1], rotated=true")[0] * 16 * 16;
  const float side = 1 << 12;
  EXPECT_NEAR(small, 25 * 16.5, 40);
  EXPECT_FLOAT_EQ(Pool({2, 2, side, side, 0.5}, "size=[1,1], rotated=true")[0] * side * side,
                  small);
  EXPECT_THAT(Pool({0, 0, 3e38, 3e38, 1}, "size=[1,1], scale=2, rotated=true"), ElementsAre(0));
}

TEST(RoiPool, OnlyTorchvisionRoundsTheCorners) {
  EXPECT_THAT(Pool({0, 0, 1.4, 0.5}, "size=[1,2], roi_pool=torchvision"), ElementsAre(10, 11));
  EXPECT_THAT(Pool({0, 0, 1.4, 0.5}, "size=[1,2], roi_pool=mmcv"), ElementsAre(11, 12));
  EXPECT_THAT(Pool({2, 2, 0, 0}, "size=[1,1], roi_pool=torchvision"), ElementsAre(22));
  EXPECT_THAT(Pool({2, 2, 0, 0}, "size=[1,1], roi_pool=mmcv"), ElementsAre(0));
}

TEST(RoiPool, OnlyABinWithNoPixelIsZero) {
  for (const char* how : {"size=[1,2], roi_pool=torchvision", "size=[1,2], roi_pool=mmcv"}) {
    EXPECT_THAT(Pool({2, 0, 5, 0}, how, -100), ElementsAre(-97, 0));
    EXPECT_THAT(Pool({2, 0, 5, 0}, how, NAN), ElementsAre(std::numeric_limits<float>::lowest(), 0));
  }
}

}  // namespace
}  // namespace detfuse
