// What must hold for any graph. `./dev fuzz` tries many more.
#include "ir/text.h"
#include "ops/ops.h"
#include "runtime/artifact.h"
#include "tests/fuzz/coverage.h"
#include "tests/unit/harness.h"
#include "tools/debug/check.h"
#include "tools/debug/fault.h"
#include "tools/debug/history.h"

namespace detfuse {
namespace {

CompileOptions OptionsOf(const Flags& flags) {
  return Must(OptionsFor(flags, Must(DevicesToCompileFor(flags))[0]));
}

std::string Text(const Graph& graph) {
  WeightFile weights("weights");
  return Print(graph, weights);
}

Graph ThroughFiles(const Graph& graph, const Path& folder) {
  WeightFile weights("weights");
  const std::string text = Print(graph, weights);
  Must(WriteFiles({{folder / "weights", Must(EncodeSafetensors(weights.tensors()))}}));
  return Must(Parse(text, Ops(), folder));
}

std::string Sources(const Graph& graph, CompileOptions options) {
  options.source_only = true;
  return Join(Must(Compile(graph, options)).plan.modules, "",
              [](const Module& module) { return module.source; });
}

class AnyGraph : public testing::Test {
 protected:
  std::vector<Case> Cases(const RandomModel& model, const std::string& device = "sim") {
    return MakeCases(model, device, folder_.path());
  }

  void ExpectSameSourceFromText(Graph graph, const CompileOptions& options) {
    SCOPED_TRACE(Text(graph));
    const std::string direct = Sources(graph, options);
    Must(Optimize(graph, {}, options));
    EXPECT_EQ(Join(Diff(direct, Sources(ThroughFiles(graph, folder_.path()), {})), "\n"), "");
  }

  TemporaryFolder folder_;
};

TEST_F(AnyGraph, KeepsItsTextAndItsAnswerThroughEveryPass) {
  for (int seed = 0; seed < SeedCount(100); ++seed) {
    const RandomModel model = MakeModel(seed);
    Case subject = std::move(Cases(model)[0]);
    SCOPED_TRACE(Cat("seed ", seed, "\n", Text(model.graph)));
    CompileOptions options = OptionsOf(subject.flags);
    options.native_edges = false;
    const std::vector<Tensor> inputs = Must(subject.OrderedInputs());
    const Results expected = Must(Interpret(model.graph, inputs, 1));
    std::vector<Tensor> slack;  // It takes many runs, and few models need it.
    Target target = TargetFor(options, subject.model);
    const auto check = [&](const std::string& pass, const Graph& after) {
      const Graph reread = ThroughFiles(after, folder_.path());
      ASSERT_EQ(Text(reread), Text(after)) << pass;
      const Results got = Must(Interpret(reread, inputs, 1));
      const double tolerance = Tolerance(model.graph, options.precision);
      const auto wrong = [&] {
        return Must(DescribeWrong(model.graph, got, expected, tolerance, slack));
      };
      if (slack.empty() && !wrong().empty()) {
        slack = Must(RoundingSlack({subject.flags, model.graph, inputs, {}, options}, expected,
                                   subject.rounding_runs));
      }
      ASSERT_EQ(wrong(), "") << pass;
    };
    Must(RunPasses(subject.model, DefaultPipeline(subject.model, options), options, target, check));
  }
}

TEST_F(AnyGraph, CompilesToTheSameSourceFromItsFusedText) {
  for (int seed = 0; seed < SeedCount(100) && !HasFailure(); ++seed) {
    SCOPED_TRACE(Cat("seed ", seed));
    ExpectSameSourceFromText(MakeModel(seed).graph,
                             At(seed % 2 == 0 ? Precision::kFp32 : Precision::kFp16));
  }
}

TEST_F(AnyGraph, CompilesToTheSameSourceWhateverTheSignOfAFoldedNan) {
  const std::string text = R"(graph @g(%x: f32[n]) {
    %zero = constant 0 : f32[]  %nan = div(%zero, %zero)  %other = neg(%nan)
    %y = mul(%x, %nan)  %z = add(%x, %other)  return %y, %z })";
  ExpectSameSourceFromText(Must(Parse(text, Ops(), folder_.path())), {});
}

// Nothing is compiled or run here, so it can afford the seeds that the rarest refusals take.
TEST_F(AnyGraph, TogetherTheyReachEveryOpRuleRefusalAndFallback) {
  if (!cpu::FindLlvm().ok()) GTEST_SKIP() << "no LLVM";
  Reached reached;
  for (int seed = 0; seed < 6000 && (seed % 100 != 0 || !NotReached(reached, true, true).empty());
       ++seed) {
    const RandomModel model = MakeModel(seed);
    NoteModel(model, reached);
    for (const char* device : {"cpu", "sim"}) {
      const std::vector<Case> cases = Cases(model, device);
      const Case& subject = cases[seed % 8 == 0 ? cases.size() - 1 : seed % 3];
      CompileOptions options = OptionsOf(subject.flags);
      options.source_only = true;
      options.on_rewrite = [&](const std::string& rewrite) { NoteRewrite(rewrite, reached); };
      const Plan plan = Must(Compile(subject.model, options)).plan;
      EXPECT_EQ(ErrorOf(DecodeArtifact(EncodeArtifact({plan}))), "OK") << seed << " on " << device;
      const Call call = Must(MakeCall(subject.flags, plan, Must(subject.OrderedInputs())));
      NotePlan(plan, Must(Bind(plan, call.inputs, call.outputs)).choices, reached);
    }
  }
  EXPECT_THAT(NotReached(reached, true, true), testing::IsEmpty());
}

TEST_F(AnyGraph, MayRoundAConcatForAllItsReaders) {
  Case subject{.model = ParseGraph(R"(graph @g(%x: f32[1,4,1,1]) {
                 %both = concat(%x, %x)
                 %w = random 1 0.5 : f32[8,8,1,1]
                 %one = constant 1 : f32[]
                 %y = conv(%both, %w)
                 %rest = sub(%both, %one)
                 return %y, %rest
               })"),
               .inputs = NamedTensors{{"x", Floats({1, 4, 1, 1}, {1.0002f, 2, 3, 4})}},
               .window_slack = Cases(MakeModel(0))[0].window_slack};
  subject.flags.device = OnHardware() ? DeviceKind::kCuda : DeviceKind::kSim;
  subject.flags.options.precision = Precision::kFp16;
  subject.flags.options.cache_dir = folder_.path();
  const Fault fault = Examine(subject, Must(Expect(subject)));
  EXPECT_EQ(fault.kind, Fault::kNone) << fault.text;
}

class RandomGraphs : public AnyGraph, public testing::WithParamInterface<int> {
 protected:
  void Check(const std::string& device) {
    for (const Case& subject : Cases(MakeModel(GetParam()), device)) {
      const Fault fault = Examine(subject, Must(Expect(subject)));
      EXPECT_TRUE(!fault || fault.kind == Fault::kRounding)
          << fault.text << "\n"
          << RunCommandFor(subject, "case.dfir") << "\n"
          << Text(subject.model);
    }
  }
};
class RandomGraphsOnCpu : public RandomGraphs {};

TEST_P(RandomGraphs, MatchTheInterpreter) { Check(OnHardware() ? "cuda" : "sim"); }

TEST_P(RandomGraphsOnCpu, MatchTheInterpreter) {
  if (!cpu::FindLlvm().ok()) GTEST_SKIP() << "no LLVM";
  Check("cpu");
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomGraphs, testing::Range(0, SeedCount(24)));
INSTANTIATE_TEST_SUITE_P(Seed, RandomGraphsOnCpu, testing::Range(0, SeedCount(100)));

}  // namespace
}  // namespace detfuse
