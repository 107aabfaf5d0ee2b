#include "ir/verifier.h"
#include "ops/ops.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

TEST(Reverifier, FindsWhatAChangeBreaksInAnOpThatPassedBefore) {
  const std::function<void(Node&)> changes[] = {
      [](Node& conv) { conv.type.shape[2] = conv.type.shape[2] + 1; },
      [](Node& conv) { conv.attributes["pads"] = Ints{1, 1, 1, 1}; },
      [](Node& conv) { conv.attributes.erase("strides"); },
      [](Node& conv) { conv.op = &Op(op::kMaxPool); },
      [](Node& conv) { conv.operands[1] = conv.operands[0]; },
      [](Node& conv) { conv.operands[0]->type.shape[3] = Dim::Symbol("h"); },
      [](Node& conv) { conv.operands[1]->value.shape[0] = 3; }};
  for (const auto& change : changes) {
    Graph graph = ParseGraph(R"(graph @g(%x: f32[1,4,h,w]) {
      %w = random 1 0.1 : f32[8,4,3,3]
      %y = conv(%x, %w)
      return %y })");
    Reverifier verifier;
    for (int i = 0; i < 2; ++i) Must(verifier.Verify(graph));
    change(graph.nodes.back());
    ASSERT_NE(ErrorOf(Verify(graph)), "OK");
    for (int i = 0; i < 2; ++i) EXPECT_EQ(ErrorOf(verifier.Verify(graph)), ErrorOf(Verify(graph)));
  }
}

}  // namespace
}  // namespace detfuse
