// The ways in which the CPU's packed conv avoids or shortens its copies.
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

class PackedConvOn : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { SKIP_WITHOUT_CPU(GetParam()); }

  static void Check(std::string_view text) {
    CompileOptions options = OnCpu(GetParam());
    options.disable = {"conv_direct"};
    Subject subject(text, options);
    subject.Check(subject.Inputs({{"n", 2}, {"w", 7}}));
    EXPECT_THAT(subject.Launched(), testing::EndsWith("conv_packed"));
  }
};

TEST_P(PackedConvOn, ReadsAMapInPlace) {
  Check(R"(graph @g(%x: f32[n,10,3,w] channels_last) { %w = random 1 1 : f32[6,5,1,1]
    %y = conv(%x, %w) {groups=2, strides=[2,1]}  return %y })");
}

TEST_P(PackedConvOn, MultipliesByOneFilter) {
  Check(R"(graph @g(%x: f32[n,37,3,w] channels_last, %w: f32[1,37,1,1]) {
    %y = conv(%x, %w)  return %y })");
  Check(R"(graph @g(%x: f32[1,5,4,w] channels_last, %w: f32[1,5,3,3]) {
    %y = conv(%x, %w) {pads=[1,1,1,1]}  return %y })");
}

TEST_P(PackedConvOn, TransposesAFilterThatIsAnInput) {
  Check(R"(graph @g(%x: f32[1,134,1,w], %w: f32[19,134,1,1]) { %y = conv(%x, %w)  return %y })");
}

// Padding times an infinite weight is NaN, so the second may skip nothing.
TEST_P(PackedConvOn, SkipsTapsThatLieOnPadding) {
  for (const std::string_view filter : {"random 1 1", "constant inf"}) {
    Check(Cat("graph @g(%x: f32[n,34,9,29] channels_last) { %w = ", filter, R"( : f32[3,34,3,3]
      %map = abs(%x)  %y = conv(%map, %w) {dilations=[6,14], pads=[6,14,5,14]}  return %y })"));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, PackedConvOn, testing::ValuesIn(kIsaNames));

}  // namespace
}  // namespace detfuse
