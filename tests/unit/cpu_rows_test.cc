// The CPU's kernels that are not convs, on each of their ways through memory.
#include <cmath>

#include "ops/interpreter.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

class CpuRows : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { SKIP_WITHOUT_CPU(GetParam()); }

  // Each of `results` is an op on `%x`, whose type is `input`.
  static std::string Text(std::string_view input, const std::vector<std::string>& results) {
    std::string body, names;
    for (size_t i = 0; i < results.size(); ++i) {
      body += Cat("%y", i, " = ", results[i], "\n");
      names += Cat(i == 0 ? "" : ", ", "%y", i);
    }
    return Cat("graph @g(%x: ", input, ") {\n", body, "return ", names, " }");
  }

  // Returns the kernels of the last run.
  static std::string Check(std::string_view input, const std::vector<std::string>& results,
                           const std::vector<Bindings>& sizes = {{}}) {
    SCOPED_TRACE(input);
    Subject subject(Text(input, results), OnCpu(GetParam()));
    for (const Bindings& each : sizes) subject.Check(subject.Inputs(each));
    return subject.Launched();
  }
};

TEST_P(CpuRows, SoftmaxTakesRowsOfAnyLength) {
  for (const char* input : {"f32[700,2]", "f32[90,21]", "f32[9,1030]"})
    Check(input, {"softmax(%x) {axes=[1]}"});
  // The last rows are too long for their exponentials to be kept.
  Check("f32[n,w]", {"softmax(%x) {axes=[1]}", "softmax(%x) {axes=[0]}"},
        {{{"n", 19}, {"w", 1}},
         {{"n", 40}, {"w", 300}},
         {{"n", 300}, {"w", 5}},
         {{"n", 1}, {"w", 70001}}});
  Check("f32[2,19,3,70]", {"softmax(%x) {axes=[1]} : f32[2,19,3,70] channels_last",
                           "softmax(%x) {axes=[1,3]} : f32[2,19,3,70] channels_last"});
}

TEST_P(CpuRows, SoftmaxKeepsTinyAndUndefinedResults) {
  const std::string text = Text("f32[4,w]", {"softmax(%x) {axes=[1]}"});
  Subject subject(text, OnCpu(GetParam()));
  constexpr int kWidth = 250;
  const std::vector<Tensor> inputs = subject.Inputs({{"w", kWidth}});
  float* x = inputs[0].as<float>();
  for (int i = 0; i < 4 * kWidth; ++i) x[i] = static_cast<float>(i % kWidth) * -0.5f;
  x[7] = -INFINITY;
  x[kWidth + 3] = NAN;
  x[3 * kWidth - 1] = INFINITY;
  std::fill_n(x + 3 * kWidth, kWidth, -INFINITY);
  const std::vector<float> got = Elements(subject.Check(inputs)[0]),
                           wanted = Elements(Must(Interpret(ParseGraph(text), inputs)).outputs[0]);
  EXPECT_EQ(got[7], 0);
  for (int i = 0; i < kWidth; ++i) EXPECT_NEAR(got[i], wanted[i], wanted[i] * 5e-7 + 0x1p-149) << i;
  for (int i = kWidth; i < 4 * kWidth; ++i) ASSERT_TRUE(std::isnan(got[i])) << i;
}

TEST_P(CpuRows, LongRowsOfFewChannelsAreFoldedInPieces) {
  const std::vector<std::string> results = {
      "reduce(%x) {axes=[2,3]}", "reduce(%x) {axes=[2,3], mode=max}", "group_norm(%x) {groups=5}"};
  EXPECT_EQ(Check("f32[n,20,h,w] channels_last", results,
                  {{{"n", 2}, {"h", 3}, {"w", 2}}, {{"n", 1}, {"h", 37}, {"w", 19}}}),
            "fold_pieces + reduce; fold_pieces + reduce; fold_pieces + group_norm");
  EXPECT_THAT(Check("f32[2,300,17,18] channels_last", {results[0], "group_norm(%x)"}),
              HasSubstr("fold_pieces"));
  EXPECT_EQ(Check("f32[2,20,5,5] channels_last", {results[0]}), "reduce");
}

TEST_P(CpuRows, AReductionJoinsLinesOnlyIfTheyAreNeighbours) {
  Subject subject(Text("f32[2,5,7,7]", {"reduce(%x) {axes=[2,3]}"}), OnCpu(GetParam()));
  subject.Check(subject.Inputs());
  subject.Check({Spread(subject.Inputs()[0], 2, 2)});
}

TEST_P(CpuRows, AReductionTransposesItsResults) {
  Check("f32[2,19,70,3] channels_last",
        {"reduce(%x) {axes=[3], mode=sum}", "reduce(%x) {axes=[0], mode=min}"});
  Check("f32[2,6,7,19]", {"group_norm(%x) {groups=2} : f32[2,6,7,19] channels_last",
                          "reduce(%x) {axes=[2]} : f32[2,6,1,19] channels_last"});
}

TEST_P(CpuRows, AResizePicksFromARowOrGathers) {
  const std::vector<std::string> results = {
      "resize(%x) {shape=[1,2,7,70]}",
      "resize(%x) {shape=[1,2,20,2*w], before=[0,0,2,0], after=[0,0,1,0]}",
      "resize(%x) {shape=[1,2,7,37], exact=true, coordinates=half_pixel}",
      ("resize(%x) {shape=[1,2,7,37], mode=linear, coordinates=half_pixel, before=[0,0,1,20], "
       "after=[0,0,2,3]}"),
      "pad(%x) {before=[0,0,1,19], after=[0,0,0,18], value=3}",
      "pad(%x) {before=[0,0,1,19], after=[0,0,0,2], mode=edge}"};
  Subject subject(Text("f32[1,2,5,w]", results), OnCpu(GetParam()));
  for (const int width : {1, 20, 100, 400}) subject.Check(subject.Inputs({{"w", width}}));
  subject.Check({Spread(subject.Inputs({{"w", 30}})[0], 3, -1)});
}

TEST_P(CpuRows, APoolReadsEitherLayoutWhereItLies) {
  const std::vector<std::string> results = {
      "max_pool(%x) {kernel=[1,1], strides=[2,2]}",
      "max_pool(%x) {kernel=[3,3], strides=[2,2], pads=[1,1,1,1], ceil=true}",
      "avg_pool(%x) {kernel=[2,7], dilations=[2,1], pads=[1,3,1,3]} : f32[2,19,5,w] channels_last",
      "avg_pool(%x) {kernel=[2,2], strides=[1,3], pads=[1,1,0,1], count_pads=true}"};
  for (const char* layout : {"", " channels_last"}) {
    Subject subject(Text(Cat("f32[2,19,5,w]", layout), results), OnCpu(GetParam()));
    for (const int width : {3, 140}) {
      const std::vector<Tensor> inputs = subject.Inputs({{"w", width}});
      inputs[0].as<float>()[2] = NAN;
      subject.Check(inputs);
      EXPECT_EQ(subject.Launched(), "max_pool; max_pool; avg_pool; avg_pool");
    }
  }
}

TEST_P(CpuRows, ThePhasesOfAPictureAreJoined) {
  Subject subject(R"(graph @g(%x: f32[1,3,9,140]) {
    %0 = slice(%x) {axis=3, count=70, step=2}  %1 = slice(%x) {axis=3, start=1, count=70, step=2}
    %y = concat(%0, %1) : f32[1,6,9,70] channels_last
    return %y })",
                  OnCpu(GetParam()));
  subject.Check(subject.Inputs());
  EXPECT_EQ(subject.Launched(), "layout");
}

TEST_P(CpuRows, GridSampleTakesSeveralShortRows) {
  Subject subject(R"(graph @g(%x: f32[2,19,5,6], %few: f32[2,45,3,2], %many: f32[2,2,w,2]) {
    %a = grid_sample(%x, %few)  %b = grid_sample(%x, %many) {mode=cubic}
    return %a, %b })",
                  OnCpu(GetParam()));
  subject.Check(subject.Inputs({{"w", 67}}));
}

TEST_P(CpuRows, GridSampleReflectsInAMapOfOnePixel) {
  Subject subject(R"(graph @g(%x: f32[1,3,1,1], %grid: f32[1,5,6,2]) {
    %y = grid_sample(%x, %grid) {padding=reflection, aligned=true}  return %y })",
                  OnCpu(GetParam()));
  subject.Check(subject.Inputs());
}

// Of the same boxes, the small ones copy their own pixels and the others whole rows.
TEST_P(CpuRows, FewBoxesCopyOnlyWhatTheySample) {
  for (const int ratio : {0, 2}) {
    Subject subject(Cat("graph @g(%map: f32[2,19,60,75], %boxes: f32[r,4], %batch: i64[r]) {",
                        "%y = roi_align(%boxes, %batch, %map) {size=[3,3], aligned=true, ratio=",
                        ratio, "} return %y }"),
                    OnCpu(GetParam()));
    for (const int count : {1, 6, 12}) {
      const std::vector<Tensor> inputs = subject.Inputs({{"r", count}});
      for (int i = 0; i < 4 * count; ++i) inputs[1].as<float>()[i] *= i / 4 % 2 == 0 ? 5 : 1;
      subject.Check(inputs);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, CpuRows, testing::ValuesIn(kIsaNames),
                         [](const auto& info) { return Cat(info.param); });

}  // namespace
}  // namespace detfuse
