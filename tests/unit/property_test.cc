// What must hold for any graph.
#include "api/compare.h"
#include "ir/text.h"
#include "ops/interpreter.h"
#include "ops/ops.h"
#include "tests/unit/harness.h"
#include "tests/unit/random_graph.h"

namespace detfuse {
namespace {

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

CompileOptions OptionsFor(int seed) {
  CompileOptions options = At(seed % 2 == 0 ? Precision::kFp32 : Precision::kFp16);
  options.fuse = seed % 7 != 6;
  options.native_edges = seed % 4 == 2;
  return options;
}

TEST(AnyGraph, KeepsItsTextAndItsAnswerThroughEveryPass) {
  const TemporaryFolder folder;
  for (int seed = 0; seed < SeedCount(100); ++seed) {
    auto [graph, sizes] = MakeRandomGraph(seed, 14);
    SCOPED_TRACE(Cat("seed ", seed, "\n", Text(graph)));
    const CompileOptions options = OptionsFor(seed);
    const std::vector<Tensor> inputs = RandomInputs(graph.InputPorts(), sizes);
    const Results expected = Must(Interpret(graph, inputs, 1));
    const double tolerance = Tolerance(graph, options.precision);
    const auto check = [&](const std::string& pass, const Graph& after) {
      const Graph reread = ThroughFiles(after, folder.path());
      ASSERT_EQ(Text(reread), Text(after)) << pass;
      const Results got = Must(Interpret(reread, inputs, 1));
      for (size_t i = 0; i < got.outputs.size(); ++i) {
        ASSERT_LE(Must(RelativeError(got.outputs[i], expected.outputs[i])), tolerance) << pass;
      }
    };
    Must(RunPasses(graph, DefaultPipeline(graph, options), options, check));
  }
}

TEST(AnyGraph, CompilesToTheSameSourceFromItsFusedText) {
  const TemporaryFolder folder;
  const auto sources = [](const Graph& graph, CompileOptions options) {
    options.source_only = true;
    return Join(Must(Compile(graph, options)).plan.modules, "",
                [](const Module& module) { return module.source; });
  };
  for (int seed = 0; seed < SeedCount(100); ++seed) {
    Graph graph = MakeRandomGraph(seed, 14).graph;
    SCOPED_TRACE(Cat("seed ", seed, "\n", Text(graph)));
    const std::string direct = sources(graph, OptionsFor(seed));
    Must(Optimize(graph, {}, OptionsFor(seed)));
    ASSERT_TRUE(sources(ThroughFiles(graph, folder.path()), {}) == direct);
  }
}

void CheckWhateverTheStrides(int seed, const CompileOptions& options) {
  auto [graph, sizes] = MakeRandomGraph(seed, 10);
  SCOPED_TRACE(Text(graph));
  Subject subject(std::move(graph), options);
  std::vector<Tensor> inputs = subject.Inputs(sizes);
  std::vector<Tensor> outputs = subject.Check(inputs);
  EXPECT_THAT(subject.GuardFailures(), Not(testing::HasSubstr("check")));
  int turn = seed;
  for (std::vector<Tensor>* tensors : {&inputs, &outputs}) {
    for (Tensor& tensor : *tensors) {
      ++turn;
      tensor = turn % 3 == 0 ? OffByOneElement(tensor)
                             : Spread(tensor, turn / 3 % tensor.rank(), turn % 3 == 1 ? 2 : -1);
    }
  }
  subject.Check(inputs, outputs);
  sizes["n"] = sizes["rois"] = 0;
  if (OutputShapes(subject.plan(), subject.Inputs(sizes)).ok())
    subject.Check(subject.Inputs(sizes));
}

class RandomGraphs : public testing::TestWithParam<int> {};
class RandomGraphsOnCpu : public RandomGraphs {};

TEST_P(RandomGraphs, MatchTheInterpreter) {
  CheckWhateverTheStrides(GetParam(), OptionsFor(GetParam()));
}

// Each conv gets one of its first candidates, which are those on wgmma, and every chain is taken.
TEST_P(RandomGraphs, MatchTheInterpreterOnHopper) {
  CompileOptions options = At(Precision::kFp16, 90), all = options;
  all.all_candidates = all.source_only = true;
  for (const Step& step : Must(Compile(MakeRandomGraph(GetParam(), 10).graph, all)).plan.steps) {
    const size_t choice = GetParam() % std::min<size_t>(step.variants.size(), 3);
    options.winners[step.shape] = {step.variants[choice].candidate, 1};
  }
  CheckWhateverTheStrides(GetParam(), options);
}

TEST_P(RandomGraphsOnCpu, MatchTheInterpreter) {
  const std::string_view isa = cpu::kIsaNames[GetParam() % std::size(cpu::kIsaNames)];
  SKIP_WITHOUT_CPU(isa);
  CheckWhateverTheStrides(GetParam(), OnCpu(isa, OptionsFor(GetParam())));
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomGraphs, testing::Range(0, SeedCount(16)));
INSTANTIATE_TEST_SUITE_P(Seed, RandomGraphsOnCpu, testing::Range(0, SeedCount(30)));

}  // namespace
}  // namespace detfuse
