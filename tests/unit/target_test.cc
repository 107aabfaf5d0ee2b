// The passes know a back end only by its table.
#include "compiler/model.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

constexpr char kConvs[] = R"(graph @g(%x: f32[1,8,6,6]) {
  %w = random 1 0.3 : f32[8,8,3,3]  %v = random 2 0.3 : f32[8,8,1,1]
  %0 = conv(%x, %w)  %1 = relu(%0)  %2 = conv(%1, %v)  %3 = conv(%2, %v)  %y = relu(%3)
  return %y })";

// A back end that the project does not have.
class MadeUpTarget : public testing::Test {
 protected:
  StatusOr<PassReport> Run(Graph& graph, const PassOptions& options = {}) {
    return RunPasses(graph, DefaultPipeline(graph, options), options, target_);
  }
  std::string Fused(const PassOptions& options = {}) {
    Graph graph = ParseGraph(kConvs);
    refusals_ = Must(Run(graph, options)).refusals;
    return Join(graph.Groups(), "; ", [](const Group& group) {
      return Join(group, " + ", [](const Nodes& nodes) { return nodes[0]->stage->family; });
    });
  }
  static bool IsConv(const Nodes& nodes) { return nodes[0]->is(op::kConv); }

  std::map<std::string, int> asked_;
  std::vector<Refusal> refusals_;
  Target target_{
      "a toy",
      {{.name = "one_tap",
        .computes = IsConv,
        .features = kOptional,
        .accepts =
            [this](const Node& conv) {
              ++asked_[conv.name];
              return conv.operands[1]->type.shape[3] == 1 ? Decision::Yes()
                                                          : Decision::No("too wide");
            }},
       {.name = "any_conv", .computes = IsConv},
       {.name = "loop", .computes = [](const Nodes& nodes) { return nodes[0]->elementwise(); }}}};
};

TEST_F(MadeUpTarget, EachAnchorGetsTheFirstRowThatAcceptsItAndIsAskedAboutOnce) {
  EXPECT_EQ(Fused(), "any_conv; one_tap; one_tap");
  EXPECT_EQ(asked_, (std::map<std::string, int>{{"0", 1}, {"2", 1}, {"3", 1}}));
  EXPECT_EQ(Cat(refusals_.at(0).rule, ": ", refusals_.at(0).reason), "one_tap: too wide");
  EXPECT_EQ(Fused({.disable = {"one_tap@2"}}), "any_conv; any_conv; one_tap");
}

TEST_F(MadeUpTarget, ARowThatNeedsVectorsGetsAChannelsLastCopy) {
  target_.families[1].needs_vectors = [](const Node&, int map) { return map == 0; };
  EXPECT_EQ(Fused(), "loop; any_conv; one_tap; one_tap");
}

TEST_F(MadeUpTarget, AGroupHasAsManyStagesAsTheTargetWants) {
  target_.families[0].features |= kChains;
  size_t most = 0;
  target_.chain_pays = [&](std::span<const Nodes> stages, Storage&, PassContext&) {
    return stages.size() <= most;
  };
  most = 2;
  EXPECT_EQ(Fused(), "any_conv + one_tap; one_tap");
  most = 3;
  EXPECT_EQ(Fused(), "any_conv + one_tap + one_tap");
  EXPECT_EQ(Fused({.disable = {"chain@2"}}), "any_conv; one_tap + one_tap");

  Graph graph = ParseGraph(kConvs);
  Must(Run(graph));
  const TemporaryFolder folder;
  for (const auto& [path, bytes] : Must(SaveModel(graph, folder.path() / "g.dfir")))
    Must(WriteFiles({{path, bytes}}));
  EXPECT_THAT(Must(LoadModel(folder.path() / "g.dfir")).Clone().Groups(),
              testing::ElementsAre(testing::SizeIs(3)));
}

TEST_F(MadeUpTarget, AnAnchorWithNoRowIsRefusedByName) {
  Graph graph = ParseGraph("graph @g(%x: f32[2,4]) { %y = softmax(%x) {axes=[1]}  return %y }");
  EXPECT_THAT(ErrorOf(Run(graph)), HasSubstr("softmax \"y\" has no kernel for a toy"));
}

TEST(Branches, AFamilyThatCannotComputeThemRefusesThem) {
  CompileOptions options = OnCpu();
  Graph graph = ParseGraph(R"(graph @g(%x: f32[1,4,2,2], %w: f32[16,4,1,1]) {
    group conv_general { %0 = conv(%x, %w)  %y = take_channels(%0) {range=[8,16]} }
    return %y })");
  EXPECT_THAT(ErrorOf(Optimize(graph, {}, options)), HasSubstr("conv_general takes no branches"));
}

}  // namespace
}  // namespace detfuse
