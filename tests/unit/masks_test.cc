// `paste_masks`: its meaning by hand, and each back end's kernel against the interpreter.
#include "ir/text.h"
#include "ops/interpreter.h"
#include "ops/ops.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAreArray;
using testing::HasSubstr;

constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();

// For an image of 70 rows and 131 columns, which is past a band and a block.
const Ints kBoxes = {
    3,      5,      120,     66,  // Inside.
    0,      0,      130,     69,  // The whole image.
    -40,    -9,     200,     99,  // Past each side.
    7,      64,     7,       64,  // One pixel.
    10,     10,     12,      11,  // Smaller than the mask.
    130,    69,     150,     80,  // Its corner alone.
    -30,    4,      -1,      20,  // Off the image.
    4,      70,     20,      90,  //
    9,      9,      8,       30,  // Inside out.
    kLeast, kLeast, kLeast,  3,   // What NaN truncates to.
    0,      0,      ~kLeast, 9,   // Too far.
};

std::vector<Tensor> WithBoxes(const Subject& subject, int64_t count) {
  const Ints corners(kBoxes.begin(), kBoxes.begin() + 4 * count);
  std::vector<Tensor> inputs = subject.Inputs({{"n", count}, {"h", 70}, {"w", 131}});
  inputs[1] = Tensor::Integers(corners, {count, 4});
  return inputs;
}

std::string Paste(std::string_view dtype,
                  std::string_view epilogue = "reshape(%0) {shape=[n,1,h,w]}") {
  return Cat("graph @g(%m: ", dtype, "[n,5,6], %b: i64[n,4], %image: u8[0,h,w]) {",
             " %0 = paste_masks(%m, %b) {shape=[h,w]}  %y = ", epilogue, " return %y }");
}

TEST(PasteMasks, ResizesByHalfPixelsAndClips) {
  const Graph graph = ParseGraph(R"(graph @g(%m: f32[1,2,2], %b: i64[1,4]) {
    %y = paste_masks(%m, %b) {shape=[3,5]}  return %y })");
  const std::vector<Tensor> inputs = {Floats({1, 2, 2}, {0, 4, 8, 12}),
                                      Tensor::Integers({1, -2, 4, 1}, {1, 4})};
  EXPECT_THAT(Elements(Must(Interpret(graph, inputs)).outputs[0]),
              ElementsAreArray({0, 6, 7, 9, 10, 0, 8, 9, 11, 12, 0, 0, 0, 0, 0}));
}

class PasteMasksOn : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      SKIP_WITHOUT_CPU("portable");
    }
  }
  CompileOptions options() const { return GetParam() ? OnCpu("portable") : CompileOptions(); }
};

TEST_P(PasteMasksOn, AnyBoxAndNoMaskAtAll) {
  Subject subject(Paste("f32"), options());
  subject.Check(WithBoxes(subject, kBoxes.size() / 4));
  EXPECT_EQ(subject.Launched(), "paste_masks");
  EXPECT_EQ(subject.Check(WithBoxes(subject, 0))[0].shape, (Ints{0, 1, 70, 131}));
  if (!GetParam()) ExpectCleanCompilation(subject.plan());
}

TEST_P(PasteMasksOn, HalfFloatsWithOddStrides) {
  Subject subject(Paste("f16"), options());
  std::vector<Tensor> inputs = WithBoxes(subject, 3);
  inputs = {Spread(inputs[0], 2, -2), Spread(inputs[1], 1, 3), inputs[2]};
  subject.Check(inputs, {Spread(subject.Check(inputs)[0], 3, 2)});
}

TEST_P(PasteMasksOn, WhatFollowsIsAKernelApart) {
  Subject subject(Paste("f32", "tanh(%0)"), options());
  subject.Check(WithBoxes(subject, 2));
  EXPECT_EQ(subject.Launched(), "paste_masks + pointwise");
}

INSTANTIATE_TEST_SUITE_P(Both, PasteMasksOn, testing::Bool(),
                         [](const auto& info) { return info.param ? "cpu" : "gpu"; });

TEST(PasteMasks, NamesWhatIsWrong) {
  const auto error = [](std::string_view boxes, std::string_view shape) {
    return ErrorOf(Parse(Cat("graph @g(%m: f32[2,3,3], %b: ", boxes,
                             ") { %y = paste_masks(%m, %b) {shape=", shape, "} return %y }"),
                         Ops()));
  };
  EXPECT_THAT(error("f32[2,4]", "[8,8]"), HasSubstr("the boxes must be integers"));
  EXPECT_THAT(error("i32[3,4]", "[8,8]"), HasSubstr("the number of boxes"));
  EXPECT_THAT(error("i32[2,5]", "[8,8]"), HasSubstr("the length of a box"));
  EXPECT_THAT(error("i32[2,4]", "[8]"), HasSubstr("a height and a width"));
}

}  // namespace
}  // namespace detfuse
