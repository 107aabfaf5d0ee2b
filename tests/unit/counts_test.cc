// Extents that only the data can tell, from the text to a run on each device.
#include "ir/text.h"
#include "ops/interpreter.h"
#include "runtime/artifact.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// `%rows` are the indices of the `k` positive scores, and `%others` of the `j` that are above 0.5.
std::string Picking(std::string_view inputs, std::string_view rest) {
  return Cat("graph @g(%scores: f32[n]", inputs, R"() {
    %zero = constant 0 : f32[]
    %half = constant 0.5 : f32[]
    %positive = less(%zero, %scores)
    %rows = nonzero(%positive) {count=k}
    %high = less(%half, %scores)
    %others = nonzero(%high) {count=j}
  )",
             rest, "}");
}

constexpr std::string_view kHead = R"(
    %column = reshape(%rows) {shape=[k,1,1,1]}
    %kept = gather(%crops, %column) {axis=0}
    %w = random 1 0.2 : f32[32,32,3,3]
    %conv = conv(%kept, %w) {pads=[1,1,1,1]}
    %features = relu(%conv)
    %mean = reduce(%features) {axes=[0], mode=sum}
    return %features, %mean)";

class Counts : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (GetParam() == 0) SKIP_WITHOUT_CPU("avx2");
  }
  static CompileOptions Options() {
    return GetParam() == 0 ? OnCpu("avx2") : At(Precision::kFp32, GetParam());
  }

  // With none, some and all of the scores above both thresholds.
  static void CheckEachCount(Subject& subject, const Bindings& sizes) {
    std::vector<Tensor> inputs = subject.Inputs(sizes);
    const std::vector<float> mixed = Elements(inputs[0]);
    for (const float shift : {0.0f, -2.0f, 2.0f, 0.0f}) {
      inputs[0] =
          Floats(inputs[0].shape, ListOf(mixed, [&](float score) { return score + shift; }));
      subject.Check(inputs);
    }
  }

  static Status Run(Subject& subject, const std::vector<Tensor>& inputs) {
    ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, AllocateOutputs(subject.plan(), inputs));
    return subject.execution().RunOnHost(inputs, outputs);
  }
};

TEST_P(Counts, AHeadRunsOnTheRowsThatAreKept) {
  Subject subject(Picking(", %crops: f32[n,32,3,3]", kHead), Options());
  for (const int64_t n : {9, 1, 0}) CheckEachCount(subject, {{"n", n}});
}

// Each piece lies where the other's count says, and the first is known before the second count.
TEST_P(Counts, AConcatWaitsForTheCountsInItsStrides) {
  Subject subject(R"(graph @g(%scores: f32[n]) {
    %zero = constant 0 : f32[]
    %positive = less(%zero, %scores)
    %rows = nonzero(%positive) {count=k}
    %across = transpose(%rows) {perm=[1,0]}
    %pair = expand(%across) {shape=[2,k]}
    %early = add(%pair, %pair)
    %negative = less(%scores, %zero)
    %others = nonzero(%negative) {count=j}
    %late = extents() {values=[k], shape=[2,j]}
    %joined = concat(%late, %early) {axis=1}
    %flat = reshape(%joined) {shape=[2*j+2*k]}
    %twice = add(%flat, %flat)
    return %twice, %joined
  })",
                  Options());
  CheckEachCount(subject, {{"n", 11}});
}

TEST_P(Counts, AFixedOutputIsPaddedByWhatACountLeaves) {
  Subject subject(Picking("", R"(
    %first = slice(%rows) {axis=0, count=min(k,4)}
    %padded = pad(%first) {before=[0,0], after=[4-min(k,4),0], value=-1}
    %found = extents() {values=[j], shape=[]}
    return %padded, %found)"),
                  Options());
  EXPECT_THAT(subject.plan().outputs[0].type.shape, ElementsAre(4, 1));
  CheckEachCount(subject, {{"n", 9}});
}

TEST_P(Counts, TheCallerAllocatesForTheBound) {
  Subject subject(
      Picking("", "%first = slice(%rows) {axis=0, count=min(k,4)}\nreturn %first, %others"),
      Options());
  const std::vector<Tensor> inputs = {Floats({6}, {1, -1, 0.25, -1, -1, -1})};
  EXPECT_THAT(Must(OutputShapes(subject.plan(), inputs)), ElementsAre(Ints{4, 1}, Ints{6, 1}));
  const std::vector<Tensor> exact = subject.Check(inputs);
  EXPECT_THAT(Elements(exact[0]), ElementsAre(0, 2));
  EXPECT_THAT(ErrorOf(subject.execution().RunOnHost(inputs, exact)),
              HasSubstr("may be as large as i64[4,1]"));
}

// With separate buffers, a kernel that ran all the same would overrun one.
TEST_P(Counts, ABrokenRequirementStopsTheRunAndIsNamed) {
  const std::string text = Picking("", R"(
    %few = slice(%others) {axis=0, count=min(j,2)}
    %copied = add(%few, %few)
    %same = reshape(%copied) {shape=[k,1]}
    %sum = add(%rows, %same)
    return %sum)");
  Subject subject(text, Options());
  const std::vector<Tensor> bad = {Floats({300}, std::vector(300, 1.0f))};
  const auto names_it = HasSubstr("the number of elements in [k,1] is 300 but must be 2");
  EXPECT_THAT(ErrorOf(Run(subject, bad)), names_it);
  EXPECT_THAT(ErrorOf(Interpret(ParseGraph(text), bad)), names_it);
  subject.Check({Floats({3}, {1, -1, 1})});
}

TEST_P(Counts, AnOverflowBreaksARequirementAndDoesNotWrap) {
  const std::string power = Join(std::vector<std::string>(22, "k"), "*");
  Subject subject(Picking("", Cat("%y = slice(%scores) {axis=0, start=", power,
                                  ", count=min(k,1)}\nreturn %y")),
                  Options());
  EXPECT_THAT(ErrorOf(Run(subject, {Floats({8}, std::vector(8, 1.0f))})),
              HasSubstr("where the count k is 8"));
}

TEST_P(Counts, AnAbsurdBoundIsRefusedBeforeAnythingIsAllocated) {
  const std::string text = Picking("", R"(
    %across = transpose(%rows) {perm=[1,0]}
    %pairs = sub(%rows, %across)
    return %pairs)");
  Subject subject(text, Options());
  CheckEachCount(subject, {{"n", 5}});
  const auto names_it = HasSubstr("may give as many as 100000 rows");
  EXPECT_THAT(ErrorOf(Run(subject, subject.Inputs({{"n", 100000}}))), names_it);
  std::string fixed = text;
  fixed.replace(fixed.find("[n]"), 3, "[100000]");
  EXPECT_THAT(ErrorOf(Compile(ParseGraph(fixed), Options())), names_it);
}

TEST_P(Counts, ADefinitionIsBoundWithTheInputs) {
  Subject subject(R"(graph @g(%x: f32[h]) {
    let size = f32floor(f32div(f32(h),0.7))
    %y = resize(%x) {shape=[size]}
    return %y
  })",
                  Options());
  EXPECT_THAT(subject.Check(subject.Inputs({{"h", 15}}))[0].shape, ElementsAre(21));
}

INSTANTIATE_TEST_SUITE_P(On, Counts, testing::Values(0, 80),
                         [](const auto& info) { return info.param == 0 ? "cpu" : "gpu"; });

TEST(CountsOnHopper, TheHeadKeepsItsKernelAndSurvivesAnArtifact) {
  SKIP_WITHOUT_HOPPER();
  const std::string text = Picking(", %crops: f32[n,32,3,3]", kHead);
  Subject subject(text, Forcing(text, At(Precision::kFp16, 90), "wgmma-128x32"));
  const std::vector<Tensor> inputs = subject.Inputs({{"n", 70}});
  const std::vector<Tensor> expected = subject.Check(inputs);
  EXPECT_THAT(subject.Launched(), HasSubstr("conv_wgmma"));
  ExpectCleanCompilation(subject.plan());

  const Plan plan = Must(DecodeArtifact(EncodeArtifact({subject.plan()})))[0];
  const auto execution = Must(GpuExecutable::Load(TestGpu(90), plan))->Start({});
  const std::vector<Tensor> outputs = Must(AllocateOutputs(plan, inputs));
  Must(execution->RunOnHost(inputs, outputs));
  EXPECT_EQ(Elements(Trim(outputs, Must(execution->ResultShapes()))[0]), Elements(expected[0]));
}

TEST(Indices, OnlyThoseThatARunMustCheckMakeItWait) {
  const auto checks = [](std::string_view indices) -> StatusOr<bool> {
    const std::string text = Cat("graph @g(%x: f32[5], %given: i64[3]) {\n%i = ", indices,
                                 "\n%y = gather(%x, %i) {axis=0}\nreturn %y\n}");
    ASSIGN_OR_RETURN(Graph graph, Parse(text, Ops()));
    CompileOptions options;
    options.source_only = true;
    return Must(Compile(std::move(graph), options)).plan.checks_indices;
  };
  EXPECT_TRUE(Must(checks("copy(%given)")));
  EXPECT_FALSE(Must(checks("constant [4, -5, 2] : i64[3]")));
  EXPECT_FALSE(Must(checks("top_k(%x) {axis=0, count=2}")));
  EXPECT_TRUE(Must(checks("top_k(%given) {axis=0, count=2}")));
  EXPECT_THAT(ErrorOf(checks("constant [0, -6] : i64[2]")),
              HasSubstr("axis 0 is 5 but must be at least 6"));
}

TEST(CountsInText, ACountMustBeNewAndBeFoundBeforeItIsUsed) {
  const auto error = [](std::string_view body) {
    return ErrorOf(Parse(Cat("graph @g(%x: bool[n]) {\n", body, "\nreturn %y\n}"), Ops()));
  };
  EXPECT_THAT(error("%y = nonzero(%x) {count=n}"), HasSubstr("is no new symbol"));
  EXPECT_THAT(error("%y = nonzero(%x) {count=k+1}"), HasSubstr("new symbol"));
  EXPECT_THAT(error("%y = extents() {values=[k]}\n%z = nonzero(%x) {count=k}"),
              HasSubstr("no input has the extent k"));
  EXPECT_THAT(error("group nonzero {\n%z = nonzero(%x) {count=k}\n%y = add(%z, %z)\n}"),
              HasSubstr("alone in its group"));
  EXPECT_THAT(error("let n = 3\n%y = copy(%x)"), HasSubstr("n is defined twice"));
  EXPECT_THAT(error("let a = b\n%y = copy(%x)"), HasSubstr("no input has the extent b"));
}

}  // namespace
}  // namespace detfuse
