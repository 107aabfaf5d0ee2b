// The corpus on aarch64, from artifacts that are compiled here. `$DETFUSE_TEST_ARM` is the command
// that runs an `artifact_host` for Arm, as under QEMU.
#include "frontend/npy.h"
#include "ops/interpreter.h"
#include "runtime/artifact.h"
#include "tests/unit/corpus.h"

namespace detfuse {
namespace {

class ArmCorpus : public testing::TestWithParam<CorpusCase> {};

TEST_P(ArmCorpus, MatchesTheInterpreter) {
  std::string command = Environment("DETFUSE_TEST_ARM");
  if (command.empty()) GTEST_SKIP() << "`./dev test` sets DETFUSE_TEST_ARM";
  const Graph graph = ParseGraph(GetParam().text);
  CompileOptions options = OnCpu("portable", GetParam().options);
  options.cpu = *FindCpu("aarch64");
  options.native_edges = false;
  const Plan plan = Must(Compile(graph, options)).plan;
  const std::vector<Tensor> inputs = RandomInputs(plan.inputs, GetParam().sizes);

  const TemporaryFolder folder;
  Files files = {{folder.path() / "model.dfa", EncodeArtifact({plan})}};
  command = Cat("cd '", folder.path().string(), "' && ", command, " model.dfa .");
  for (size_t i = 0; i < inputs.size(); ++i) {
    files.emplace_back(folder.path() / Cat("in", i), Must(EncodeNpy(inputs[i])));
    command += Cat(" in", i);
  }
  Must(WriteFiles(files));
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)

  const std::vector<Tensor> expected = Must(Interpret(graph, inputs)).outputs;
  for (size_t i = 0; i < expected.size(); ++i) {
    const Tensor got = Must(DecodeNpy(Must(ReadFile(folder.path() / Cat(i, ".npy")))));
    EXPECT_LE(Must(RelativeError(got, expected[i], QuantiserStep(*graph.outputs[i].value))),
              Tolerance(graph, Precision::kFp32));
  }
}

INSTANTIATE_TEST_SUITE_P(All, ArmCorpus, testing::ValuesIn(AllCases()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace detfuse
