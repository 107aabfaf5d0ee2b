// Each rule for a box's pyramid level, on boxes that sit on its thresholds.
#include <cmath>

#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;

// Map Pn is filled with n, so a box's result names its level.
std::vector<float> Levels(std::string_view rule,
                          const std::vector<std::pair<float, float>>& sides) {
  std::string maps;
  for (int level = 2; level <= 5; ++level)
    maps += Cat("%p", level, " = constant ", level, " : f32[1,2,4,4] ");
  const std::string text =
      Cat("graph @g(%boxes: f32[r,4], %batch: i64[r]) { ", maps,
          "%y = roi_align(%boxes, %batch, %p2, %p3, %p4, %p5) {size=[1,1], ratio=1, ",
          "scales=[0.0001,0.0001,0.0001,0.0001], ", rule, "} return %y }");
  std::vector<float> corners;
  for (const auto& [width, height] : sides) corners.insert(corners.end(), {0, 0, width, height});
  const std::vector<Tensor> inputs = {Floats({std::ssize(sides), 4}, corners),
                                      Indices(Ints(sides.size()))};
  std::vector<float> levels;
  for (const bool fuse : {true, false}) {  // Each is also held to the interpreter.
    CompileOptions options;
    options.fuse = fuse;
    const std::vector<float> pooled = Elements(Subject(text, options).Check(inputs)[0]);
    levels.clear();
    for (size_t i = 0; i < pooled.size(); i += 2) levels.push_back(std::round(pooled[i]));
  }
  return levels;
}

std::vector<float> OfSquares(std::string_view rule, const std::vector<float>& sides) {
  std::vector<std::pair<float, float>> squares;
  squares.reserve(sides.size());
  for (const float side : sides) squares.emplace_back(side, side);
  return Levels(rule, squares);
}

constexpr char kTorchvision[] = "levels=torchvision, level_range=[2,5]";
constexpr char kDetectron2[] = "levels=detectron2, level_range=[2,5]";
constexpr char kMmdet[] = "levels=mmdet";

TEST(Levels, TheRulesDisagreeJustBelowAThreshold) {
  const std::vector<float> sides = {111.9999, 111.99993, 111.99997, 112};
  EXPECT_THAT(OfSquares(kTorchvision, sides), ElementsAre(2, 3, 3, 3));
  EXPECT_THAT(OfSquares(kDetectron2, sides), ElementsAre(2, 2, 2, 3));
  EXPECT_THAT(OfSquares(kMmdet, sides), ElementsAre(2, 2, 3, 3));
}

TEST(Levels, EveryRuleStepsAtEachDoublingAndStopsAtTheEnds) {
  for (const char* rule : {kTorchvision, kDetectron2, kMmdet}) {
    EXPECT_THAT(OfSquares(rule, {0, 1, 223.999, 224, 447.998, 448, 5000}),
                ElementsAre(2, 2, 3, 4, 4, 5, 5))
        << rule;
    EXPECT_THAT(Levels(rule, {{56, 896}, {-500, 500}, {-500, -500}}), ElementsAre(4, 0, 5)) << rule;
  }
}

TEST(Levels, ANegativeAreaHasNoMapUnlessTheOpSaysSo) {
  const std::vector<std::pair<float, float>> sides = {{-9, 9}, {9, -1e-30}, {-9, 0}, {-30, -30}};
  for (const std::string mode : {"avg", "max_sample", "max_corner"}) {
    EXPECT_THAT(Levels(Cat("areas=[100,400,400], mode=", mode), sides),
                ElementsAre(0, 0, testing::Gt(0), testing::Gt(0)));
  }
  EXPECT_THAT(Levels("areas=[100,400,400], negative_area=first_map", sides),
              ElementsAre(2, 2, 2, 5));
}

TEST(Levels, TheRulesConstantsAndRangeMayChange) {
  EXPECT_THAT(OfSquares("levels=torchvision, level_range=[4,5]", {100, 447, 448, 5000}),
              ElementsAre(2, 2, 3, 3));
  EXPECT_THAT(
      OfSquares(Cat(kDetectron2, ", canonical_size=100, canonical_level=3"), {99, 100, 200}),
      ElementsAre(2, 3, 4));
  EXPECT_THAT(OfSquares("levels=mmdet, finest_size=10", {19, 20, 80}), ElementsAre(2, 3, 5));
}

TEST(Levels, AStatedAreaIsTheLeastOfItsLevel) {
  EXPECT_THAT(OfSquares("areas=[100,400,400]", {std::nextafter(10.0f, 0.0f), 10, 19, 20}),
              ElementsAre(2, 3, 3, 5));
}

}  // namespace
}  // namespace detfuse
