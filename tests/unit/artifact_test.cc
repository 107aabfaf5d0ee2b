// A checksum is no signature, so a plan that is read must be one that the host can evaluate.
#include "runtime/artifact.h"

#include "tests/unit/harness.h"

namespace detfuse {
namespace {

TEST(AnArtifact, WithARightChecksumAndAnUnsoundPlanIsRefused) {
  const Plan sound =
      Must(Compile(ParseGraph("graph @g(%x: f32[n]) { %y = relu(%x) return %y }"), {})).plan;
  const auto error = [&](void (*spoil)(Plan&)) {
    Plan plan = sound;
    spoil(plan);
    return ErrorOf(DecodeArtifact(EncodeArtifact({plan})));
  };
  EXPECT_EQ(error([](Plan&) {}), "OK");
  for (void (*spoil)(Plan&) : {
           +[](Plan& plan) { plan.steps[0].elements = Dim::Symbol("m"); },
           +[](Plan& plan) { plan.outputs[0].type.shape[0] = Dim::Symbol(symbols::Input(0)); },
           +[](Plan& plan) {
             plan.steps[0].variants[0].launches[0].blocks = Dim::Symbol(symbols::Buffer(9));
           },
           +[](Plan& plan) {
             plan.requirements.push_back({"n", 4, Condition::Relation::kMultipleOf, 0});
           },
           +[](Plan& plan) { plan.inputs[0].type.layout = Layout::kChannelsLast; },
           +[](Plan& plan) { plan.typical_sizes.clear(); },
       }) {
    EXPECT_THAT(error(spoil), testing::HasSubstr("malformed"));
  }
}

}  // namespace
}  // namespace detfuse
