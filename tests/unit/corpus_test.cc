// The corpus, and what reduced precision and NaN do to every kernel.
#include "tests/unit/corpus.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "compiler/tune.h"

namespace detfuse {
namespace {

using enum Precision;
using testing::HasSubstr;

// `launched` as `Kernels` lists it.
std::string MainKernels(const std::string& launched) {
  const std::set<std::string> helpers = {"layout", "pack_filter", "weigh_boxes", "order_boxes",
                                         "fold_pieces"};
  std::vector<std::string> names =
      absl::StrSplit(launched, absl::ByAnyChar(";+ "), absl::SkipEmpty());
  std::erase_if(names, [&](const std::string& name) { return helpers.contains(name); });
  return names.empty() ? launched.substr(0, launched.find(';')) : Join(names, " ");
}

class Corpus : public testing::TestWithParam<std::tuple<CorpusCase, int>> {};

TEST_P(Corpus, MatchesTheInterpreter) {
  auto [entry, arch] = GetParam();
  if (OnHardware() && arch != 80) GTEST_SKIP() << "a real GPU has one architecture";
  entry.options.arch = arch;
  Subject subject(entry.text, entry.options);
  subject.Check(subject.Inputs(entry.sizes));
  // Turing's tensor cores take only fp16.
  if (subject.plan().arch == 75 && entry.options.precision != kFp16)
    absl::StrReplaceAll({{"conv_mma", "conv_tiled"}}, &entry.kernels.gpu);
  EXPECT_EQ(MainKernels(subject.Launched()), entry.kernels.gpu);
  EXPECT_THAT(subject.GuardFailures(), Not(HasSubstr("check")));
  ExpectCleanCompilation(subject.plan());
}

INSTANTIATE_TEST_SUITE_P(All, Corpus,
                         testing::Combine(testing::ValuesIn(AllCases()),
                                          testing::Values(75, 80, 89, 90, 120)),
                         [](const auto& info) {
                           return Cat(std::get<0>(info.param).name, "_sm", std::get<1>(info.param));
                         });

// CI takes the shortlists of sm_90a. `DETFUSE_TEST_CANDIDATES=all` takes all, of every
// architecture.
bool TakesAllCandidates() { return Environment("DETFUSE_TEST_CANDIDATES") == "all"; }

class EveryCandidate : public testing::TestWithParam<std::tuple<CorpusCase, int>> {};

TEST_P(EveryCandidate, AgreesWithTheOthers) {
  auto [entry, arch] = GetParam();
  entry.options.arch = arch;
  entry.options.all_candidates = true;
  entry.options = Sized(entry.options, 8);
  if (TakesAllCandidates()) entry.options.shortlist = 0;
  Subject subject(entry.text, entry.options);
  const std::vector<Tensor> inputs = subject.Inputs(entry.sizes);
  const TuneReport report = Must(Tune(subject.on_gpu(), inputs, subject.Check(inputs)));
  EXPECT_THAT(report.failures, testing::IsEmpty());
  EXPECT_GT(report.checked, 0);
  ExpectCleanCompilation(subject.plan());
}

std::vector<CorpusCase> CasesWithCandidates() {
  std::vector<CorpusCase> cases = AllCases();
  std::erase_if(cases, [](const CorpusCase& entry) {
    const std::string& kernels = entry.kernels.gpu;
    return !kernels.ends_with("conv_mma") && !kernels.ends_with("conv_tiled") &&
           entry.name != "Depthwise";
  });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(All, EveryCandidate,
                         testing::Combine(testing::ValuesIn(CasesWithCandidates()),
                                          testing::ValuesIn(TakesAllCandidates()
                                                                ? std::vector{75, 80, 89, 90, 120}
                                                                : std::vector{90})),
                         [](const auto& info) {
                           return Cat(std::get<0>(info.param).name, "_sm", std::get<1>(info.param));
                         });

class CpuCorpus : public testing::TestWithParam<std::tuple<CorpusCase, std::string_view>> {};

TEST_P(CpuCorpus, MatchesTheInterpreter) {
  const auto& [entry, isa] = GetParam();
  SKIP_WITHOUT_CPU(isa);
  Subject subject(entry.text, OnCpu(isa, entry.options));
  subject.Check(subject.Inputs(entry.sizes));
  const auto own = entry.kernels.by_isa.find(std::string(isa));
  EXPECT_EQ(MainKernels(subject.Launched()),
            own == entry.kernels.by_isa.end() ? entry.kernels.cpu : own->second);
  if (subject.Launched().find("conv_direct") == std::string::npos) return;
  CompileOptions options = OnCpu(isa, entry.options);
  options.disable.emplace("conv_direct");
  Subject packed(entry.text, options);
  packed.Check(packed.Inputs(entry.sizes));
  EXPECT_THAT(packed.Launched(), HasSubstr("conv_packed"));
}

INSTANTIATE_TEST_SUITE_P(All, CpuCorpus,
                         testing::Combine(testing::ValuesIn(AllCases()),
                                          testing::ValuesIn(kIsaNames)),
                         [](const auto& info) {
                           return Cat(std::get<0>(info.param).name, "_", std::get<1>(info.param));
                         });

// What keeps the tests above from passing on a slower kernel.
TEST(MainKernels, ShowAFallToTheGeneralConv) {
  SKIP_WITHOUT_CPU("portable");
  CorpusCase entry = AllCases()[0];
  entry.options.disable = {"conv_mma", "conv_tiled", "conv_winograd", "conv_direct", "conv_packed"};
  for (const CompileOptions& options : {entry.options, OnCpu("portable", entry.options)}) {
    Subject subject(entry.text, options);
    subject.Check(subject.Inputs());
    EXPECT_EQ(MainKernels(subject.Launched()), "conv_general");
  }
}

TEST(Fp16, OnlyTheMapsNeedFitItsRange) {
  for (const bool fuse : {true, false}) {
    CompileOptions options = At(kFp16);
    options.fuse = fuse;
    Subject subject(R"(graph @g(%x: f32[1,8,4,4], %v: f32[8,1,1]) {
      %w = random 1 0.3 : f32[8,8,1,1]  %large = constant 1e6 : f32[]
      %0 = add(%v, %large)  %1 = mul(%x, %large)  %2 = div(%1, %0)  %y = conv(%2, %w)
      return %y })",
                    options);
    subject.Check(subject.Inputs());
  }
}

TEST(Fp16, AModelsOwnRoundingSurvivesFusion) {
  Subject subject(R"(graph @g(%x: f16[64]) {
    %large = constant 1536 : f16[]  %0 = add(%x, %large)  %y = sub(%0, %large)
    return %y })",
                  At(kFp16));
  EXPECT_THAT(Elements(subject.Check(subject.Inputs())[0]),
              testing::Each(testing::AnyOf(-1, 0, 1)));
}

TEST(NotFinite, PassesThroughEveryKernel) {
  for (const Precision precision : {kFp32, kFp16}) {
    Subject subject(R"(graph @g(%x: f32[1,5,8,8]) {
      %w = random 1 0.2 : f32[6,5,3,3]  %low = constant -1 : f32[]  %high = constant 1 : f32[]
      %0 = conv(%x, %w)  %1 = relu(%0)  %2 = clip(%1, %low, %high)  %y = max_pool(%2) {kernel=[2,2]}
      return %y })",
                    At(precision));
    const std::vector<Tensor> inputs = subject.Inputs();
    inputs[0].as<float>()[0] = NAN;
    inputs[0].as<float>()[63] = INFINITY;
    const std::vector<float> y = Elements(subject.Check(inputs)[0]);
    EXPECT_EQ(std::ranges::count_if(y, [](float value) { return std::isnan(value); }), 6);
  }
}

}  // namespace
}  // namespace detfuse
