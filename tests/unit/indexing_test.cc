// Gathers, scatters, running sums and grid sampling on each back end, against the interpreter.
#include "ops/interpreter.h"
#include "runtime/random.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Integer inputs are drawn from `-reach` up to `reach`. The symbol `k` is `k`, and then 0.
struct IndexCase {
  std::string name, kernel, inputs, body;
  int reach = 1, k = 0;
};

void PrintTo(const IndexCase& entry, std::ostream* out) { *out << entry.body; }

std::vector<IndexCase> Cases() {
  return {
      {"Rows", "pointwise", "%x: f32[7,20], %i: i64[k,1]", "%0 = gather(%x, %i) %y = tanh(%0)", 7,
       33},
      {"Elements", "pointwise", "%x: f16[3,9], %i: i32[3,k]", "%y = gather(%x, %i) {axis=1}", 9,
       21},
      {"IntegersAcrossRows", "pointwise", "%x: i64[5,1], %i: i8[k,11]", "%y = gather(%x, %i)", 5,
       3},
      {"TwoAxesInABatch", "pointwise", "%x: u8[2,4,5,16], %i: i64[2,k,1,1], %j: i64[1,k,1,1]",
       "%y = gather(%x, %i, %j) {axis=1}", 4, 6},
      {"InAnEpilogue", "conv", "%x: f32[1,8,k,5], %t: f32[1,12,4,1], %i: i64[1,1,k,5]",
       "%w = random 1 0.3 : f32[12,8,1,1] %c = conv(%x, %w) %g = gather(%t, %i) {axis=2} "
       "%y = add(%c, %g)",
       4, 3},
      {"ScatterRows", "scatter", "%x: f32[6,3,10,10], %u: f32[k,3,10,10], %i: i64[k,1,1,1]",
       "%0 = scatter(%x, %u, %i) %y = tanh(%0)", 6, 9},
      {"ScatterPartOfEachLine", "scatter", "%x: f16[4,5,3], %u: f16[3,k,2], %i: i32[3,k,2]",
       "%y = scatter(%x, %u, %i) {axis=1}", 5, 8},
      {"ScatterSumsOfRows", "scatter",
       "%x: f32[3,4,12], %u: f32[k,2,12], %i: i64[k,2,1], %j: i64[k,1,1]",
       "%y = scatter(%x, %u, %i, %j) {mode=add}", 3, 40},
      {"ScatterProductsOfIntegers", "scatter", "%x: i32[2,9], %u: i32[2,k], %i: i64[1,k]",
       "%y = scatter(%x, %u, %i) {axis=1, mode=mul}", 9, 7},
      {"ScatterManyOnFew", "scatter", "%x: f32[5], %u: f32[k], %i: i64[k]",
       "%y = scatter(%x, %u, %i)", 5, 700},
      {"SumsOfLongLines", "cumsum", "%x: f32[2,k]", "%0 = cumsum(%x) {axis=1} %y = neg(%0)", 1,
       600},
      {"SumsAcrossLines", "cumsum", "%x: f16[k,131]", "%y = cumsum(%x) {exclusive=true}", 1, 9},
      {"SumsOfIntegers", "cumsum", "%x: i64[k,2]", "%y = cumsum(%x) {exclusive=true, reverse=true}",
       1 << 30, 70},
      {"GridLinear", "grid_sample", "%x: f32[2,20,5,6], %p: f32[2,3,k,2]",
       "%s = constant 1.5 : f32[] %g = mul(%p, %s) %0 = grid_sample(%x, %g) %y = relu(%0)", 1, 70},
      {"GridNearest", "grid_sample", "%x: f16[1,3,4,1], %p: f32[1,k,5,2]",
       "%s = constant 3 : f32[] %g = mul(%p, %s) "
       "%y = grid_sample(%x, %g) {mode=nearest, padding=reflection, aligned=true}",
       1, 4},
      {"GridCubic", "grid_sample", "%x: f32[1,8,k,4] channels_last, %g: f16[1,3,5,2]",
       "%y = grid_sample(%x, %g) {mode=cubic, padding=border}", 1, 3},
  };
}

std::string TextOf(const IndexCase& entry) {
  return Cat("graph @g(", entry.inputs, ") { ", entry.body, " return %y }");
}

std::vector<Tensor> InputsOf(const Subject& subject, const IndexCase& entry, int k) {
  std::vector<Tensor> inputs = subject.Inputs({{"k", k}});
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!IsFloat(inputs[i].dtype)) FillRandom(inputs[i], i, -entry.reach, entry.reach);
  }
  return inputs;
}

CompileOptions On(std::string_view device) {
  return device == "gpu" ? CompileOptions() : OnCpu(device);
}

class IndexKernel : public testing::TestWithParam<std::tuple<IndexCase, std::string_view>> {
  void SetUp() override {
    if (const std::string_view device = std::get<1>(GetParam()); device != "gpu") {
      SKIP_WITHOUT_CPU(device);
    }
  }
};

TEST_P(IndexKernel, MatchesTheInterpreter) {
  const auto& [entry, device] = GetParam();
  Subject subject(TextOf(entry), On(device));
  std::vector<Tensor> inputs = InputsOf(subject, entry, entry.k);
  const Tensor dense = subject.Check(inputs)[0];
  EXPECT_THAT(subject.Launched(), HasSubstr(entry.kernel));
  ExpectCleanCompilation(subject.plan());

  const auto apart = [](const Tensor& tensor) { return Spread(tensor, tensor.rank() - 1, -3); };
  subject.Check(ListOf(inputs, apart), {apart(dense)});
  subject.Check(ListOf(inputs, OffByOneElement));
  subject.Check(InputsOf(subject, entry, 1));
  subject.Check(InputsOf(subject, entry, 0));
}

class BadIndex : public IndexKernel {};

TEST_P(BadIndex, FailsTheRunAndNoLaterOne) {
  const auto& [entry, device] = GetParam();
  const Graph graph = ParseGraph(TextOf(entry));
  Subject subject(graph.Clone(), On(device));
  const size_t place =
      std::ranges::find(subject.plan().inputs, "i", &Port::name) - subject.plan().inputs.begin();
  for (const int64_t bad : Ints{entry.reach, -entry.reach - 1, INT64_MAX, INT64_MIN}) {
    const std::vector<Tensor> inputs = InputsOf(subject, entry, entry.k);
    inputs[place].as<int64_t>()[inputs[place].size() - 1] = bad;
    EXPECT_THAT(ErrorOf(Interpret(graph, inputs)), HasSubstr("out of range"));
    Status ran =
        subject.execution().RunOnHost(inputs, Must(AllocateOutputs(subject.plan(), inputs)));
    if (ran.ok()) ran = subject.execution().ResultShapes().status();
    EXPECT_THAT(ErrorOf(ran), HasSubstr("out of range")) << bad;
  }
  subject.Check(InputsOf(subject, entry, entry.k));
}

std::vector<IndexCase> CasesWithWideIndices() {
  std::vector<IndexCase> cases = Cases();
  std::erase_if(cases,
                [](const IndexCase& it) { return it.inputs.find("%i: i64") == it.inputs.npos; });
  return cases;
}

std::string NameOf(const testing::TestParamInfo<IndexKernel::ParamType>& info) {
  return Cat(std::get<0>(info.param).name, "_", std::get<1>(info.param));
}

INSTANTIATE_TEST_SUITE_P(All, IndexKernel,
                         testing::Combine(testing::ValuesIn(Cases()),
                                          testing::Values("gpu", "portable", "avx2", "avx512")),
                         NameOf);
INSTANTIATE_TEST_SUITE_P(All, BadIndex,
                         testing::Combine(testing::ValuesIn(CasesWithWideIndices()),
                                          testing::Values("gpu", "avx2")),
                         NameOf);

TEST(Gather, MovesRowsAsVectors) {
  const Subject subject(TextOf(Cases()[0]));
  EXPECT_THAT(subject.plan().modules[0].source, HasSubstr("GatherRun<4>(Gathered"));
}

TEST(GridSample, TakesCoordinatesThatAreNotFinite) {
  SKIP_WITHOUT_CPU("portable");
  const std::vector<Tensor> inputs = {
      Floats({1, 1, 1, 3}, {1, 2, 3}),
      Floats({1, 1, 4, 2}, {NAN, 0, -INFINITY, 0, INFINITY, 0, 3e38, 0})};
  for (const std::string_view device : {"gpu", "portable"}) {
    Subject subject(R"(graph @g(%x: f32[1,1,1,3], %g: f32[1,1,4,2]) {
      %0 = grid_sample(%x, %g)  %1 = grid_sample(%x, %g) {padding=border}
      %2 = grid_sample(%x, %g) {mode=cubic, padding=reflection}
      return %0, %1, %2 })",
                    On(device));
    const std::vector<Tensor> results = subject.Check(inputs);
    EXPECT_THAT(Elements(results[0]), ElementsAre(0, 0, 0, 0));
    EXPECT_THAT(Elements(results[1]), ElementsAre(1, 1, 3, 3));
  }
}

}  // namespace
}  // namespace detfuse
